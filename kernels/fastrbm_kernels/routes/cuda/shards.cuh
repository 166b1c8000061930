// W in fp32, in registers for a whole launch, with whatever else has its shape.
//
// A block owns a rectangle of tiles, its shard, and each of its warps a part of that. A lane holds the places that a
// tensor core gives it: PART_ROWS visible by PART_COLUMNS hidden units. Values for single units are repeated in every
// lane and part that has the unit.
constexpr int PART_ROWS = 2 * Visible::WARP_TILES, PART_COLUMNS = 4 * Hidden::WARP_TILES;
static_assert(Visible::SHARD_WARPS * Hidden::SHARD_WARPS == WARPS);

template <class Visit>
DEVICE void for_each_weight(Visit visit) {
  repeat<PART_ROWS>([&](int row) { repeat<PART_COLUMNS>([&](int column) { visit(row, column); }); });
}

DEVICE bool has_shard() { return block_index() < Visible::SHARDS * Hidden::SHARDS; }

// Where this warp's part lies, counted in parts along each layer.
struct Place {
  int visible, hidden;

  static DEVICE Place of_warp() {
    const unsigned block = block_index(), warp = opaque(warp_index());
    return {int(block / Hidden::SHARDS * Visible::SHARD_WARPS + warp / Hidden::SHARD_WARPS),
            int(block % Hidden::SHARDS * Hidden::SHARD_WARPS + warp % Hidden::SHARD_WARPS)};
  }

  DEVICE Patch patch(int tile, int strip) const {
    return {visible * Visible::WARP_TILES + tile, 2 * hidden * Hidden::WARP_TILES + strip};
  }
  DEVICE int visible_unit(int row) const { return patch(row / 2, 0).row(2 * (row % 2)); }
  DEVICE int hidden_unit(int column) const { return patch(0, column / 2).column(column % 2); }
};

// A value for each of a lane's units of one layer.
template <bool IS_VISIBLE>
struct Margin {
  static constexpr int COUNT = IS_VISIBLE ? PART_ROWS : PART_COLUMNS, UNITS = IS_VISIBLE ? VISIBLE : HIDDEN;
  float at[COUNT];

  static DEVICE int unit(Place place, int index) {
    return IS_VISIBLE ? place.visible_unit(index) : place.hidden_unit(index);
  }
  // Of the parts that have these units, which one this is.
  static DEVICE int part(Place place) { return IS_VISIBLE ? place.hidden : place.visible; }
  static DEVICE bool is_first_lane() { return IS_VISIBLE ? lane_index() % 4 == 0 : lane_index() < 4; }
  static DEVICE bool is_first_copy() { return part(Place::of_warp()) == 0 && is_first_lane(); }

  static DEVICE Margin load(const float* values) {
    const Place place = Place::of_warp();
    Margin margin;
    repeat<COUNT>([&](int i) { margin.at[i] = unit(place, i) < UNITS ? values[unit(place, i)] : 0; });
    return margin;
  }

  DEVICE void store(float* values) const {
    const Place place = Place::of_warp();
    if (!is_first_copy()) return;
    repeat<COUNT>([&](int i) {
      if (unit(place, i) < UNITS) values[unit(place, i)] = at[i];
    });
  }

  DEVICE float squares_counted_once() const {
    float total = 0;
    repeat<COUNT>([&](int i) { total += at[i] * at[i]; });
    return is_first_copy() ? total : 0;
  }

  // Publishes this part's term of a change: the sum of its lanes' values, and in the first part also `whole`.
  template <class Layer, int TERMS>
  DEVICE void publish_term(Changes<Layer, TERMS>& changes, const Margin& whole) const {
    const Place place = Place::of_warp();
    repeat<COUNT>([&](int i) {
      const float sum = IS_VISIBLE ? sum_lanes<1, 4>(at[i]) : sum_lanes<4, WARP>(at[i]);
      if (is_first_lane()) changes.terms[part(place)][unit(place, i)] = part(place) == 0 ? sum + whole.at[i] : sum;
    });
  }
};

using VisibleMargin = Margin<true>;
using HiddenMargin = Margin<false>;

struct Margins {
  VisibleMargin visible;
  HiddenMargin hidden;
};

// A lane's values of something shaped like W.
struct Part {
  Four patches[PART_ROWS / 2][PART_COLUMNS / 2];

  DEVICE float& operator()(int row, int column) { return patches[row / 2][column / 2].at[2 * (row % 2) + column % 2]; }

  template <class Visit>
  DEVICE void for_each_stored(Visit visit) {
    const Place place = Place::of_warp();
    for_each_weight([&](int row, int column) {
      const int visible = place.visible_unit(row), hidden = place.hidden_unit(column);
      if (visible < VISIBLE && hidden < HIDDEN) visit((*this)(row, column), visible * HIDDEN + hidden);
    });
  }

  static DEVICE Part load(const float* matrix) {
    Part part = {};
    part.for_each_stored([&](float& value, int offset) { value = matrix[offset]; });
    return part;
  }

  DEVICE void store(float* matrix) {
    for_each_stored([&](float value, int offset) { matrix[offset] = value; });
  }

  // In 16 bits, for the passes.
  DEVICE void publish_to(Weights& matrix) const {
    const Place place = Place::of_warp();
    repeat<PART_ROWS / 2>([&](int tile) {
      repeat<PART_COLUMNS / 2>([&](int strip) { matrix.store(place.patch(tile, strip), patches[tile][strip]); });
    });
  }

  // Adds the transpose of `visible` times `hidden`, and returns the column sums of both. The whole block calls it.
  DEVICE Margins add_statistics(Visible::Activations& visible, Hidden::Activations& hidden, int rows) {
    auto& factors = shared().factors;
    const unsigned block = block_index(), warp = opaque(warp_index());
    const int first_visible_tile = block / Hidden::SHARDS * Visible::SHARD_TILES;
    const int first_hidden_tile = block % Hidden::SHARDS * Hidden::SHARD_TILES;
    Tile* left_tiles = factors.visible + warp / Hidden::SHARD_WARPS * Visible::WARP_TILES;
    Tile* right_tiles = factors.hidden + warp % Hidden::SHARD_WARPS * Hidden::WARP_TILES;
    // A product with ones leaves each sum in the lanes that need it.
    Four visible_sums[PART_ROWS / 2] = {}, hidden_sums[PART_COLUMNS / 2] = {};
#pragma unroll 1
    for (int first = 0; first * TILE < rows; first += FACTOR_TILES) {
      const int height = smaller(ceil_div(rows, TILE) - first, FACTOR_TILES);
      visible.fetch<FACTOR_TILES, Visible::SHARD_TILES>(factors.visible, first, first_visible_tile, height);
      hidden.fetch<FACTOR_TILES, Hidden::SHARD_TILES>(factors.hidden, first, first_hidden_tile, height);
      wait_for_copies();
      sync_block();
      constexpr int UNROLLED = Visible::WARP_TILES * Hidden::WARP_TILES <= 2 ? 4 : 1;
#pragma unroll UNROLLED
      for (int depth = 0; depth < height; ++depth) {
        Fragment right[Hidden::WARP_TILES];
        repeat<Hidden::WARP_TILES>([&](int tile) {
          right[tile] = Fragment::of<true>(right_tiles[depth * Hidden::SHARD_TILES + tile]);
        });
        repeat<PART_ROWS / 2>([&](int tile) {
          const Fragment left = Fragment::of<true>(left_tiles[depth * Visible::SHARD_TILES + tile]);
          repeat<PART_COLUMNS / 2>([&](int strip) {
            add_product(patches[tile][strip], left, right[strip / 2], strip % 2);
          });
          add_product(visible_sums[tile], left, Fragment::ones(), 0);
        });
        repeat<PART_COLUMNS / 2>([&](int strip) {
          add_product(hidden_sums[strip], Fragment::ones(), right[strip / 2], strip % 2);
        });
      }
      sync_block();
    }
    Margins sums;
    repeat<PART_ROWS>([&](int row) { sums.visible.at[row] = visible_sums[row / 2].at[2 * (row % 2)]; });
    repeat<PART_COLUMNS>([&](int column) { sums.hidden.at[column] = hidden_sums[column / 2].at[column % 2]; });
    return sums;
  }
};
