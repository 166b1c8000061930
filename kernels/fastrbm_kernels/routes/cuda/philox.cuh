// The package's one random stream; reference/random.py defines it.
struct Stream {
  unsigned key[2];
  u64 draw;
  static DEVICE Stream at(const u64* rng) { return {{unsigned(rng[0]), unsigned(rng[0] >> 32)}, rng[1]}; }
  DEVICE Stream after(i64 draws) const { return {{key[0], key[1]}, draw + draws}; }
};

// Philox4x32-10. The four uniforms are for chains {c, c + 8} by units {2j, 2j + 1}, unit fastest.
DEVICE void draw_uniforms(Stream stream, unsigned chain_pair, unsigned unit_pair, float (&uniforms)[4]) {
  unsigned words[4] = {chain_pair, unit_pair, unsigned(stream.draw), unsigned(stream.draw >> 32)};
#pragma unroll
  for (unsigned round = 0; round < 10; ++round) {
    const u64 first = u64(words[0]) * 0xD2511F53u, second = u64(words[2]) * 0xCD9E8D57u;
    words[0] = unsigned(second >> 32) ^ words[1] ^ (stream.key[0] + round * 0x9E3779B9u);
    words[2] = unsigned(first >> 32) ^ words[3] ^ (stream.key[1] + round * 0xBB67AE85u);
    words[1] = unsigned(second);
    words[3] = unsigned(first);
  }
  // (top 23 bits + 1/2) / 2^23, exactly, with no conversion from an integer.
#pragma unroll
  for (int i = 0; i < 4; ++i) uniforms[i] = bits_to_float(0x3F800000u | words[i] >> 9) - (1 - 0x1p-24f);
}

// Takes a logit to the base-2 logarithm of the odds against the unit being on.
constexpr float LOGIT_TO_LOG_ODDS = -1.4426950408889634f;

DEVICE float probability(float log_odds) { return fast_reciprocal(1 + fast_exp2(log_odds)); }

// uniform < sigmoid(logit), with no division.
DEVICE bool is_on(float uniform, float log_odds) { return fmaf(uniform, fast_exp2(log_odds), uniform) < 1; }
