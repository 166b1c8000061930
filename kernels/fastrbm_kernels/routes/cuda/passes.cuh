// Products of a layer's activations with W, or with anything of W's shape.
//
// Rows come in chunks, which the teams take in turn. Each member of a team holds the weights into its own slice of
// the units in shared memory, and a copy of the slice's biases. The teams' copies stay equal because they add the same
// numbers in the same order.
constexpr int CHUNK_ROWS = CHUNK_TILES * TILE;

DEVICE int team_index() { return unsigned(block_index()) / MEMBERS; }
DEVICE int member_index() { return unsigned(block_index()) % MEMBERS; }

struct Nothing {};

// Computes `Layer` from `Source`.
template <class Layer, class Source, bool UP>
struct Pass {
  // A chunk's result is made in rounds, of as many tiles as give each warp one patch to finish. The warps that share
  // a tile divide its sum between them.
  static constexpr int RESULT_TILES = CHUNK_TILES * Layer::SLICE;
  static constexpr int ROUND_TILES = smaller(next_power_of_two(RESULT_TILES), WARPS / 2);
  static constexpr int SHARES = WARPS / ROUND_TILES, ROUNDS = ceil_div(RESULT_TILES, ROUND_TILES);
  static constexpr int SLICE_UNITS = Layer::SLICE * TILE;

  static DEVICE Tile* weights() { return UP ? shared().weights.up : shared().weights.down; }
  static DEVICE Tile* inputs() { return shared().inputs + (KEEPS_INPUTS && !UP ? CHUNK_TILES * Visible::TILES : 0); }
  static DEVICE float* biases() { return shared().biases + (UP ? 0 : Hidden::SLICE * TILE); }
  static DEVICE float* means() { return shared().means + (UP ? 0 : Hidden::SLICE * TILE); }

  static DEVICE int first_unit() { return member_index() * SLICE_UNITS; }
  static DEVICE bool has_slice() { return team_index() < TEAMS && first_unit() < Layer::UNITS; }
  static DEVICE bool has_work(int rows) { return has_slice() && team_index() * CHUNK_ROWS < rows; }

  static DEVICE float bias(Patch patch, int place) { return biases()[patch.column(place) - first_unit()]; }
  static DEVICE float mean(Patch patch, int place) { return means()[patch.column(place) - first_unit()]; }
  static DEVICE bool is_inside(Patch patch, int place, int rows) {
    return patch.row(place) < rows && patch.column(place) < Layer::UNITS;
  }

  // `slice` is biases() or means().
  static DEVICE void load(float* slice, const float* values) {
    for (int unit = thread_index(); unit < SLICE_UNITS; unit += THREADS)
      slice[unit] = first_unit() + unit < Layer::UNITS ? values[first_unit() + unit] : 0;
  }

  static DEVICE void store(const float* slice, float* values) {
    for (int unit = thread_index(); unit < SLICE_UNITS; unit += THREADS)
      if (team_index() == 0 && first_unit() + unit < Layer::UNITS) values[first_unit() + unit] = slice[unit];
  }

  // Four lanes share a unit's terms, so that all of them are on their way at once.
  template <int COUNT>
  static DEVICE void absorb(float* slice, const Changes<Layer, COUNT>& changes) {
    if (!has_slice()) return;
    const int lane = opaque(lane_index());
#pragma unroll 1
    for (int first = 8 * warp_index(); first < SLICE_UNITS; first += 8 * WARPS) {
      const int unit = first + lane % 8;
      float change = 0;
#pragma unroll 16
      for (int group = 0; group < COUNT; group += 4)
        if (const int term = group + lane / 8; term < COUNT) change += changes.terms[term][first_unit() + unit];
      change = sum_lanes<8, WARP>(change);
      if (lane < 8) slice[unit] += change;
    }
  }

  // The next product waits for the copies that these two start.
  static DEVICE void fetch_weights(Weights& matrix, int rows) {
    if (!has_work(rows)) return;
    const int first = member_index() * Layer::SLICE;
    if constexpr (UP) matrix.fetch<Source::TILES, Layer::SLICE>(weights(), 0, first);
    else matrix.fetch<Layer::SLICE, Source::TILES>(weights(), first, 0);
  }

  static DEVICE void fetch_inputs(typename Source::Activations& source, int chunk) {
    source.template fetch<CHUNK_TILES, Source::TILES>(inputs(), chunk * CHUNK_TILES, 0);
  }

  // The patch that this warp finishes in a round. False if it has none.
  static DEVICE bool find_patch(int chunk, int round, Patch& patch) {
    const unsigned warp = opaque(warp_index());
    const unsigned tile = round * ROUND_TILES + warp / 2;
    patch.row_tile = chunk * CHUNK_TILES + tile / Layer::SLICE;
    patch.strip = 2 * (member_index() * Layer::SLICE + tile % Layer::SLICE) + warp % 2;
    return warp < 2 * ROUND_TILES && tile < RESULT_TILES && patch.strip < 2 * Layer::TILES;
  }

  template <class Visit>
  static DEVICE void for_each_round(int rows, Visit visit) {
    if (!has_slice()) return;
#pragma unroll 1
    for (int chunk = team_index(); chunk * CHUNK_ROWS < rows; chunk += TEAMS)
#pragma unroll 1
      for (int round = 0; round < ROUNDS; ++round) visit(chunk, round);
  }

  // Visits the patches that `multiply` would give to this warp.
  template <class Visit>
  static DEVICE void for_each_patch(int rows, Visit visit) {
    for_each_round(rows, [&](int chunk, int round) {
      if (Patch patch; find_patch(chunk, round, patch)) visit(patch);
    });
  }

  static DEVICE void sum_share(int round) {
    const unsigned warp = opaque(warp_index());
    const unsigned tile = round * ROUND_TILES + warp / SHARES;
    if (tile >= RESULT_TILES) return;
    constexpr int DEPTH_STRIDE = UP ? Layer::SLICE : 1, UNIT_STRIDE = UP ? 1 : Source::TILES;
    Tile* left_tiles = inputs() + tile / Layer::SLICE * Source::TILES + warp % SHARES;
    Tile* right_tiles = weights() + tile % Layer::SLICE * UNIT_STRIDE + warp % SHARES * DEPTH_STRIDE;
    Four sums[2] = {};
    const auto add_tile = [&](int depth) {
      const Fragment left = Fragment::of<false>(left_tiles[depth]);
      const Fragment right = Fragment::of<UP>(right_tiles[depth * DEPTH_STRIDE]);
      add_product(sums[0], left, right, 0);
      add_product(sums[1], left, right, 1);
    };
    constexpr int EVEN_DEPTH = Source::TILES / SHARES * SHARES;
#pragma unroll 8
    for (int depth = 0; depth < EVEN_DEPTH; depth += SHARES) add_tile(depth);
    if (EVEN_DEPTH + int(warp % SHARES) < Source::TILES) add_tile(EVEN_DEPTH);
    shared().partial_sums[warp][0][lane_index()] = sums[0];
    shared().partial_sums[warp][1][lane_index()] = sums[1];
  }

  // supply(chunk) fills inputs(). prepare(patch) runs before the inputs are awaited, which hides its latency, and what
  // it returns goes to finish(patch, sums, prepared).
  template <class Supply, class Prepare, class Finish>
  static DEVICE void multiply(int rows, Supply supply, Prepare prepare, Finish finish) {
    for_each_round(rows, [&](int chunk, int round) {
      Patch patch;
      const bool has_patch = find_patch(chunk, round, patch);
      decltype(prepare(patch)) prepared = {};
      if (has_patch) prepared = prepare(patch);
      if (round == 0) supply(chunk);
      wait_for_copies();
      sync_block();
      sum_share(round);
      sync_block();
      if (!has_patch) return;
      const Four* shares = &shared().partial_sums[warp_index() / 2 * SHARES][warp_index() % 2][lane_index()];
      finish(patch, sum_fours<SHARES>(shares, 2 * WARP), prepared);
    });
  }

  // A `supply` that copies from global memory. The team's first chunk may be in inputs() already.
  static DEVICE auto copied_from(typename Source::Activations& source, bool has_first_chunk = false) {
    return [&source, has_first_chunk](int chunk) {
      if (!has_first_chunk || chunk >= TEAMS) fetch_inputs(source, chunk);
    };
  }
};

using Up = Pass<Hidden, Visible, true>;
using Down = Pass<Visible, Hidden, false>;
