// Block-Gibbs sweeps with W in shared memory as fp16, and the chains as bits.
//
// A layer is cut into tiles of 16 units, dealt out to the `members` blocks of a team; each member holds the weights
// into its own tiles. A group of 32 chains is run by one crew: some warps of every member. A lane holds the same
// places of a tensor core's result as of its left operand, so the 16 bits that it draws of a tile go, as one word,
// to the same lane of the crew's other warps. Each word carries a tag that says which sweep it is from, so there are
// no barriers and no fences. A layer needs one mailbox only: no warp can redraw a tile before it has seen the whole
// other layer, and whoever drew that had finished reading.
#include "hardware.cuh"
#include "numbers.cuh"
#include "patience.cuh"
#include "philox.cuh"

constexpr int GROUP = 32;

// Of each tile a lane holds 4 chains (rows, 8 apart) by 2 halves (8 units apart) by 2 neighbouring units.
DEVICE int chain_in_group(int row) { return 8 * row + lane_index() / 4; }
DEVICE int unit_in_tile(int half, int neighbour) { return 8 * half + lane_index() % 4 * 2 + neighbour; }
DEVICE constexpr int bit_place(int row, int half, int neighbour) { return 16 * neighbour + 14 - 4 * half - row; }
// The bits of the first half sit in the exponent fields of two fp16 numbers, so one mask makes an operand of them.
// A set bit then reads as this power of two, which the row's sums are divided by.
DEVICE constexpr float bit_value(int row) { return (1 << (16 >> row)) * 0x1p-15f; }
// Tags alternate between two other bits, so a word is never mistaken for the one before it, or for a cleared one.
constexpr unsigned FIRST_TAG = 1, BOTH_TAGS = 3;

// A lane's part of 16 x 16 weights, as the right operands for the two halves of a tile.
struct alignas(16) Fragment {
  unsigned halves[2][2];
};

struct Place {
  int member, members;  // this block in its team
  int part, parts;      // this warp among its crew's warps in the block
};

template <int UNITS, int INPUTS, class Element>
struct Layer {
  static constexpr int TILES = ceil_div(UNITS, TILE), INPUT_TILES = ceil_div(INPUTS, TILE);
  static constexpr int WORDS = ceil_div(TILES, 4) * 4;  // for each lane, in fours for wide loads

  struct Weights {
    Fragment fragments[INPUT_TILES][WARP];
    float log_odds[TILE];
  };

  Place place;
  Weights* weights;   // one for each tile of this member
  unsigned* mailbox;  // [tile / 4][lane][tile % 4], from this lane's first word
  typename Element::Stored* states;
  i64 chains;

  DEVICE int tile_at(int held) const { return held * place.members + place.member; }
  DEVICE Weights* weights_end() const { return weights + ceil_div(TILES, place.members); }

  // Run by the whole block.
  DEVICE void stage(const float* weight, i64 input_stride, i64 unit_stride, const float* bias) const {
    const int tiles_held = ceil_div(TILES - place.member, place.members);
    const auto at = [&](int input, int unit) {
      return input < INPUTS && unit < UNITS ? weight[input * input_stride + unit * unit_stride] : 0;
    };
#pragma unroll 2
    for (int job = warp_index(); job < tiles_held * INPUT_TILES; job += WARPS) {
      const int held = job / INPUT_TILES, input_tile = job % INPUT_TILES;
      Fragment fragment;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int unit = tile_at(held) * TILE + i / 2 * 8 + lane_index() / 4;
        const int input = input_tile * TILE + unit_in_tile(i % 2, 0);
        fragment.halves[i / 2][i % 2] = pack_halves(at(input, unit), at(input + 1, unit));
      }
      weights[held].fragments[input_tile][lane_index()] = fragment;
    }
    for (int job = thread_index(); job < tiles_held * TILE; job += THREADS) {
      const int unit = tile_at(job / TILE) * TILE + job % TILE;
      weights[job / TILE].log_odds[job % TILE] = unit < UNITS ? LOGIT_TO_LOG_ODDS * bias[unit] : 0;
    }
  }

  DEVICE void send(int tile, unsigned bits, unsigned tag) const {
    publish(mailbox + tile / 4 * 4 * WARP + tile % 4, bits | tag);
  }

  DEVICE void receive(unsigned (&words)[WORDS], unsigned tag) const {
    for (Patience patience;; patience.spend()) {
      unsigned common = tag;
#pragma unroll
      for (int tile = 0; tile < TILES; tile += 4) peek_four(mailbox + tile * WARP, words + tile);
#pragma unroll
      for (int tile = 0; tile < TILES; ++tile) common &= words[tile];
      if (!lanes_where(!common)) return;
    }
  }

  // Calls visit(state, bit) for each of this lane's units of a tile that is not padding.
  template <class Visit>
  DEVICE void for_each_state(i64 group, int tile, Visit visit) const {
#pragma unroll
    for (int row = 0; row < 4; ++row) {
      const i64 chain = group * GROUP + opaque(chain_in_group(row));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int unit = tile * TILE + unit_in_tile(i / 2, i % 2);
        if (chain < chains && unit < UNITS) visit(states[chain * UNITS + unit], 1u << bit_place(row, i / 2, i % 2));
      }
    }
  }

  DEVICE void send_stored(i64 group, unsigned tag) const {
    for (int held = place.part; tile_at(held) < TILES; held += place.parts) {
      unsigned bits = 0;
      for_each_state(group, tile_at(held), [&](auto state, unsigned bit) { bits |= state ? bit : 0; });
      send(tile_at(held), bits, tag);
    }
  }

  DEVICE void store(i64 group, int tile, unsigned bits) const {
    for_each_state(group, tile, [&](auto& state, unsigned bit) { state = bits & bit ? Element::ONE : 0; });
  }

  // Padded units are drawn like any other: their weights are zero, so they reach nothing.
  template <int INPUT_WORDS>
  DEVICE unsigned draw_tile(int held, const unsigned (&inputs)[INPUT_WORDS], Stream stream, unsigned first_pair) const {
    float sums[2][2][4] = {};  // [16 chains][half][row of the two, neighbour]
#pragma unroll
    for (int k = 0; k < INPUT_TILES; ++k) {
      const unsigned word = opaque(inputs[k]);
      const Fragment fragment = weights[held].fragments[k][lane_index()];
#pragma unroll
      for (int sixteen = 0; sixteen < 2; ++sixteen) {
        unsigned operand[4];
#pragma unroll
        for (int i = 0; i < 4; ++i)
          operand[i] = (word << i / 2 * 4) & (0x10001u << bit_place(2 * sixteen + i % 2, 0, 0));
        multiply_halves(sums[sixteen][0], operand, fragment.halves[0]);
        multiply_halves(sums[sixteen][1], operand, fragment.halves[1]);
      }
    }
    stream = {{opaque(stream.key[0]), opaque(stream.key[1])}, stream.draw};
    unsigned bits = 0;
#pragma unroll
    for (int call = 0; call < 4; ++call) {
      const int sixteen = call / 2, half = call % 2;
      float uniforms[4];
      const int unit = tile_at(held) * TILE + unit_in_tile(half, 0);
      draw_uniforms(stream, first_pair + chain_in_group(sixteen), unit / 2, uniforms);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int row = 2 * sixteen + i / 2;
        const float bias = weights[held].log_odds[unit_in_tile(half, i % 2)];
        const float log_odds = fmaf(sums[sixteen][half][i], LOGIT_TO_LOG_ODDS / bit_value(row), bias);
        bits |= unsigned(is_on(uniforms[i], log_odds)) << bit_place(row, half, i % 2);
      }
    }
    return bits;
  }

  // Draws this warp's tiles once `source` has arrived with `tag`, and calls deliver(tile, bits) for each.
  template <class Source, class Deliver>
  DEVICE void draw(const Source& source, unsigned tag, Stream stream, unsigned first_pair, Deliver deliver) const {
    if (tile_at(place.part) >= TILES) return;  // nobody waits for this warp, so it could miss the tag
    unsigned inputs[Source::WORDS];
    source.receive(inputs, tag);
#pragma unroll 1
    for (int held = place.part; tile_at(held) < TILES; held += place.parts)
      deliver(tile_at(held), draw_tile(held, inputs, stream, first_pair));
  }
};

// A start that held probabilities could not be sent as bits, so the visible states are bool.
using Visible = Layer<VISIBLE, HIDDEN, UInt8>;
using Hidden = Layer<HIDDEN, VISIBLE, HIDDEN_STATE>;

// `scratch` is cleared: a ticket counter padded to four words, then the two mailboxes of every crew.
KERNEL resident(UInt8::Stored* visible_states, HIDDEN_STATE::Stored* hidden_states, i64 chains,
                const float* weight, i64 visible_stride, i64 hidden_stride, const float* visible_bias,
                const float* hidden_bias, u64* rng, i64 sweeps, i64 first_chain, i64 members, i64 crews,
                unsigned* scratch) {
  const int teams = block_count() / int(members), team = block_index() / int(members);
  const int crew = warp_index() % int(crews) * teams + team;
  const Place place = {block_index() % int(members), int(members), warp_index() / int(crews), WARPS / int(crews)};
  unsigned* mailbox = scratch + 4 + crew * (Visible::WORDS + Hidden::WORDS) * WARP + 4 * lane_index();

  Stream& start = *static_cast<Stream*>(shared_memory());
  const Visible visible = {place, reinterpret_cast<Visible::Weights*>(&start + 1), mailbox, visible_states, chains};
  const Hidden hidden = {place, reinterpret_cast<Hidden::Weights*>(visible.weights_end()),
                         mailbox + Visible::WORDS * WARP, hidden_states, chains};
  if (thread_index() == 0) {
    start = Stream::at(rng);
    if (int(take_ticket(scratch)) == block_count() - 1) rng[1] = start.draw + 2 * sweeps;  // all have read it
  }
  visible.stage(weight, hidden_stride, visible_stride, visible_bias);
  hidden.stage(weight, visible_stride, hidden_stride, hidden_bias);
  sync_block();
  if (place.part >= place.parts) return;

  unsigned tag = FIRST_TAG;
  for (i64 group = crew; group * GROUP < chains; group += teams * crews) {
    const unsigned first_pair = (first_chain + group * GROUP) / 2;
    visible.send_stored(group, tag);
    for (i64 sweep = 0; sweep < sweeps; ++sweep, tag ^= BOTH_TAGS) {
      const bool last = sweep == sweeps - 1;
      hidden.draw(visible, tag, start.after(2 * sweep), first_pair, [&](int tile, unsigned bits) {
        hidden.send(tile, bits, tag);
        if (last) hidden.store(group, tile, bits);
      });
      visible.draw(hidden, tag, start.after(2 * sweep + 1), first_pair, [&](int tile, unsigned bits) {
        if (last) visible.store(group, tile, bits);
        else visible.send(tile, bits, tag ^ BOTH_TAGS);
      });
    }
  }
}
