// Matrices of 16-bit numbers as tiles, and how a launch deals them out. tiling.py chooses the constants.
//
// Every block has two roles, and may be idle in either:
// - in a pass (passes.cuh) it is a member of a team, and computes its slice of a layer for the team's rows;
// - it owns a shard of W in fp32 (shards.cuh), for which it sums the statistics of all the rows.
// The roles meet in global memory, through matrices whose padding is zero and stays zero.
using Operand = OPERAND;

// 16 x 16 numbers as four 8 x 8 matrices, each row by row. A warp stores a result, copies a tile, and loads it with or
// without transposing, all in whole cache lines and with no bank conflict.
struct alignas(16) Tile {
  unsigned pairs[2][2][WARP];  // [half of the columns][half of the rows]

  DEVICE char* lane_bytes() { return reinterpret_cast<char*>(this) + 16 * lane_index(); }
};

// A tensor core's result: 16 rows by a strip of 8 columns, of which each lane holds four places.
struct Patch {
  int row_tile, strip;

  DEVICE int row(int place) const { return TILE * row_tile + 8 * (place / 2) + lane_index() / 4; }
  DEVICE int column(int place) const { return 8 * strip + 2 * (lane_index() % 4) + place % 2; }
};

template <int ROWS, int COLUMNS>
struct Matrix {
  Tile tiles[ROWS][COLUMNS];

  DEVICE void store(Patch patch, const Four& values) {
    auto& pairs = tiles[patch.row_tile][patch.strip / 2].pairs[patch.strip % 2];
    pairs[0][lane_index()] = Operand::pack(values.at[0], values.at[1]);
    pairs[1][lane_index()] = Operand::pack(values.at[2], values.at[3]);
  }

  // The block starts copying `height` by WIDTH tiles to shared memory, where they lie row by row. The warps divide the
  // longer side, so that all of a warp's copies are at fixed distances from its first.
  template <int MOST_HEIGHT, int WIDTH>
  DEVICE void fetch(Tile* to, int first_row, int first_column, int height = MOST_HEIGHT) {
    constexpr bool TALL = MOST_HEIGHT >= WIDTH;
    constexpr int ROW_STEP = TALL ? WARPS : 1, COLUMN_STEP = TALL ? 1 : WARPS;
    const int warp = opaque(warp_index()), own_row = TALL ? warp : 0, own_column = TALL ? 0 : warp;
    char* target = to[own_row * WIDTH + own_column].lane_bytes();
    const char* source = tiles[first_row + own_row][first_column + own_column].lane_bytes();
#pragma unroll
    for (int row = 0; row < MOST_HEIGHT; row += ROW_STEP)
#pragma unroll
      for (int column = 0; column < WIDTH; column += COLUMN_STEP)
        if (own_row < height - row && own_column < WIDTH - column)
          start_copy(target + (row * WIDTH + column) * sizeof(Tile), source + (row * COLUMNS + column) * sizeof(Tile));
  }
};

// A tile as either operand of a product.
struct Fragment {
  unsigned pairs[2][2];  // [half of the axis that is summed over][half of the other]

  template <bool SUM_OVER_ROWS>
  static DEVICE Fragment of(Tile& tile) {
    unsigned loaded[4];
    load_matrices<SUM_OVER_ROWS>(loaded, tile.lane_bytes());
    return {{{loaded[0], loaded[SUM_OVER_ROWS ? 2 : 1]}, {loaded[SUM_OVER_ROWS ? 1 : 2], loaded[3]}}};
  }

  static DEVICE Fragment ones() {
    constexpr unsigned PAIR = 0x10001u * Operand::ONE;
    return {{{PAIR, PAIR}, {PAIR, PAIR}}};
  }
};

// Adds one of the two patches of the product.
DEVICE void add_product(Four& sums, const Fragment& left, const Fragment& right, int half) {
  const unsigned a[4] = {left.pairs[0][0], left.pairs[0][1], left.pairs[1][0], left.pairs[1][1]};
  const unsigned b[2] = {right.pairs[0][half], right.pairs[1][half]};
  Operand::multiply(sums.at, a, b);
}

// `Split` in tiling.py.
template <int UNIT_COUNT, int SLICE_TILES, int SHARD_COUNT, int WARPS_ALONG, int TILES_OF_WARP>
struct Split {
  static constexpr int UNITS = UNIT_COUNT, TILES = ceil_div(UNITS, TILE), SLICE = SLICE_TILES;
  static constexpr int SHARDS = SHARD_COUNT, SHARD_WARPS = WARPS_ALONG, WARP_TILES = TILES_OF_WARP;
  static constexpr int SHARD_TILES = SHARD_WARPS * WARP_TILES, PARTS = SHARDS * SHARD_WARPS;
  static constexpr int SPAN = larger(MEMBERS * SLICE, SHARDS * SHARD_TILES);

  using Activations = Matrix<ROW_TILES, SPAN>;
};

struct Visible : Split<VISIBLE, VISIBLE_SLICE, VISIBLE_SHARDS, VISIBLE_WARPS, VISIBLE_WARP_TILES> {};
struct Hidden : Split<HIDDEN, HIDDEN_SLICE, HIDDEN_SHARDS, HIDDEN_WARPS, HIDDEN_WARP_TILES> {};
using Weights = Matrix<Visible::SPAN, Hidden::SPAN>;

// What the shards add to one value for each unit of a layer, as COUNT terms.
template <class Layer, int COUNT>
struct Changes {
  float terms[COUNT][Layer::SPAN * TILE];
};

struct Shared {
  // The passes are over by the time that the statistics are summed.
  union {
    struct {
      Tile up[Visible::TILES * Hidden::SLICE], down[Visible::SLICE * Hidden::TILES];
    } weights;
    struct {
      Tile visible[FACTOR_TILES * Visible::SHARD_TILES], hidden[FACTOR_TILES * Hidden::SHARD_TILES];
    } factors;
  };
  Tile inputs[CHUNK_TILES * (KEEPS_INPUTS ? Visible::TILES + Hidden::TILES : larger(Visible::TILES, Hidden::TILES))];
  Four partial_sums[WARPS][2][WARP];
  float biases[(Hidden::SLICE + Visible::SLICE) * TILE], means[(Hidden::SLICE + Visible::SLICE) * TILE];
  float grid_sums[WARPS + 1][WARPS];
};
static_assert(sizeof(Shared) == SHARED_BYTES, "tiling.py must agree");

DEVICE Shared& shared() { return *static_cast<Shared*>(shared_memory()); }
