// Per-sample training, many samples in one launch, with W in the registers of one cluster.
//
// A block owns COLUMNS hidden units, and each of its threads ROWS visible units of those columns. The two biases and
// means are copies: every block keeps all the visible units, and every warp its block's hidden units, 32 to a slot.
// The copies stay equal because they add the same numbers in the same order. Padding is zero and stays zero.
#include "hardware.cuh"
#include "numbers.cuh"
#include "reductions.cuh"
#include "rules.cuh"
#include "rank_two.cuh"

constexpr int SLOTS = ceil_div(COLUMNS, WARP), WIDTH = SLOTS * WARP;
// How many fours of visible units each block adds up for the cluster.
constexpr int SHARE = ceil_div(VISIBLE, 4 * CLUSTER_BLOCKS);

using Tile = float[ROWS][COLUMNS];

struct Shared {
  Four shares[CLUSTER_BLOCKS * SHARE], totals[CLUSTER_BLOCKS * SHARE];
  Four visible_terms[WARPS], hidden_terms[CLUSTER_BLOCKS];
  float projections[WARPS][WIDTH];
  float hidden[WARPS][WIDTH], hidden_delta[WARPS][WIDTH];  // a copy for each warp saves a block barrier
  // With no momentum a velocity is just the last move, so it is rebuilt at the end from that move's factors.
  float last_hidden[WIDTH], last_delta[WIDTH], last_up[ROWS * THREADS], last_down[ROWS * THREADS];
  float scales[ROWS * THREADS];  // each thread's own, for which it has no registers left
};
static_assert(sizeof(Shared) == SHARED_BYTES, "layouts.py must agree");

DEVICE int visible_unit(int row) { return row * THREADS + thread_index(); }
DEVICE int slot_column(int slot) { return slot * WARP + lane_index(); }
DEVICE int hidden_unit(int column) { return block_index() * COLUMNS + column; }
DEVICE bool has_row(int row) { return visible_unit(row) < VISIBLE; }
DEVICE bool has_column(int column) { return column < COLUMNS && hidden_unit(column) < HIDDEN; }

// Calls visit(row, column, offset in W) for each of this thread's weights that is not padding.
template <class Visit>
DEVICE void for_each_weight(Visit visit) {
  const int first_row = opaque(visible_unit(0)), first_column = opaque(hidden_unit(0));
#pragma unroll
  for (int r = 0; r < ROWS; ++r)
#pragma unroll
    for (int c = 0; c < COLUMNS; ++c)
      if (first_row < VISIBLE - r * THREADS && first_column < HIDDEN - c)
        visit(r, c, i64(first_row * HIDDEN + first_column) + r * THREADS * HIDDEN + c);
}

// A row of the data, left unconverted so that nothing waits for it until the next step.
struct Sample {
  DATA::Stored stored[ROWS];
  bool exists;

  DEVICE Sample(const DATA::Stored* data, i64 data_rows, i64 index) : exists(index >= 0 && index < data_rows) {
#pragma unroll
    for (int r = 0; r < ROWS; ++r) stored[r] = exists && has_row(r) ? data[index * VISIBLE + visible_unit(r)] : 0;
  }
  DEVICE float value(int row) const { return exists ? DATA::value(stored[row]) : not_a_number(); }
};

// This warp's part of inputs times W.
template <int SLOT = 0>
DEVICE void project(Shared& shared, const Tile& w, const float (&inputs)[ROWS]) {
  constexpr int FIRST = SLOT * WARP, COUNT = COLUMNS - FIRST < WARP ? COLUMNS - FIRST : WARP;
  float sums[COUNT] = {};
#pragma unroll
  for (int c = 0; c < COUNT; ++c)
#pragma unroll
    for (int r = 0; r < ROWS; ++r) sums[c] += inputs[r] * w[r][FIRST + c];
  const float sum = warp_sums(sums);
  shared.projections[warp_index()][slot_column(SLOT)] = lane_index() < COUNT ? sum : 0;
  if constexpr (SLOT + 1 < SLOTS) project<SLOT + 1>(shared, w, inputs);
}

DEVICE float projected(const Shared& shared, int slot) {
  float sum = 0;
#pragma unroll
  for (int warp = 0; warp < WARPS; ++warp) sum += shared.projections[warp][slot_column(slot)];
  return sum;
}

// W times the hidden units. Each block adds up one share of the visible units, then hands it to all the others.
DEVICE void reconstruct(Shared& shared, const Tile& w, float (&products)[ROWS]) {
  float sums[ROWS] = {};
#pragma unroll
  for (int c = 0; c < COLUMNS; ++c)
#pragma unroll
    for (int r = 0; r < ROWS; ++r) sums[r] += w[r][c] * shared.hidden[warp_index()][c];
#pragma unroll
  for (int r = 0; r < ROWS; ++r) {
    const int four = visible_unit(r) / 4;
    float* place = &shared.shares[block_index() * SHARE + four % SHARE].at[thread_index() % 4];
    if (four < CLUSTER_BLOCKS * SHARE) store_in_block(four / SHARE, place, sums[r]);
  }
  sync_cluster();
#pragma unroll 1
  for (int job = thread_index(); job < CLUSTER_BLOCKS * SHARE; job += THREADS) {
    const int four = block_index() * SHARE + job % SHARE;
    if (4 * four >= VISIBLE) continue;  // no thread may have sent this one
    Four* place = &shared.totals[four];
    store_in_block(job / SHARE, place->at, sum_fours<CLUSTER_BLOCKS>(&shared.shares[job % SHARE], SHARE).at);
  }
  sync_cluster();
#pragma unroll
  for (int r = 0; r < ROWS; ++r)
    products[r] = has_row(r) ? shared.totals[visible_unit(r) / 4].at[thread_index() % 4] : 0;
}

DEVICE Four sum_over_cluster(Shared& shared, const Four& hidden_terms) {
  if (warp_index() == 0) {
    const float term = warp_sums(hidden_terms.at);
#pragma unroll
    for (int first = 0; first < CLUSTER_BLOCKS; first += WARP / 4)
      if (const int block = first + lane_index() / 4; block < CLUSTER_BLOCKS)
        store_in_block(block, &shared.hidden_terms[block_index()].at[lane_index() % 4], term);
  }
  sync_cluster();
  return sum_fours<CLUSTER_BLOCKS>(shared.hidden_terms);
}

DEVICE void write_velocities(const Shared& shared, float last_size, float* weight, float* visible, float* hidden) {
  for_each_weight([&](int r, int c, i64 offset) {
    weight[offset] = shared.last_up[visible_unit(r)] * shared.last_delta[c] +
                     shared.last_down[visible_unit(r)] * shared.last_hidden[c];
  });
  for (int unit = thread_index(); unit < VISIBLE && block_index() == 0; unit += THREADS)
    visible[unit] = BIAS_GAIN * shared.last_down[unit];
  for (int c = thread_index(); has_column(c); c += THREADS)
    hidden[hidden_unit(c)] = BIAS_GAIN * last_size * shared.last_delta[c];
}

KERNEL sequential(const DATA::Stored* data, i64 data_rows, const i64* order, const float* cooldowns, i64 steps,
                  float* weight, float* visible_bias, float* hidden_bias, float* weight_velocity,
                  float* visible_velocity, float* hidden_velocity, const float* visible_mean, float* hidden_mean,
                  const float* data_scale, float positive_slope, float negative_slope, float positive_output_slope,
                  float negative_output_slope, i64 adaptive, float constant_step, float* log) {
  Shared& shared = *static_cast<Shared*>(shared_memory());
  const Slopes slopes = {positive_slope, negative_slope};
  const Slopes output_slopes = {positive_output_slope, negative_output_slope};
  const int warp = warp_index();

  Tile w = {};
  for_each_weight([&](int r, int c, i64 offset) { w[r][c] = weight[offset]; });
  float bv[ROWS], x_mean[ROWS], bh[SLOTS], y_mean[SLOTS];
#pragma unroll
  for (int r = 0; r < ROWS; ++r) {
    bv[r] = has_row(r) ? visible_bias[visible_unit(r)] : 0;
    x_mean[r] = has_row(r) ? visible_mean[visible_unit(r)] : 0;
    shared.scales[visible_unit(r)] = has_row(r) ? data_scale[visible_unit(r)] : 0;
  }
#pragma unroll
  for (int s = 0; s < SLOTS; ++s) {
    bh[s] = has_column(slot_column(s)) ? hidden_bias[hidden_unit(slot_column(s))] : 0;
    y_mean[s] = has_column(slot_column(s)) ? hidden_mean[hidden_unit(slot_column(s))] : 0;
  }
  // Rows are fetched one step ahead and their indices two, so no step waits for global memory.
  Sample sample(data, data_rows, steps > 0 ? order[0] : -1);
  i64 next_index = steps > 1 ? order[1] : -1;
  bool moved = false;
  float last_size = 0;
  sync_cluster();  // a block's shared memory exists only once it runs

  for (i64 step = 0; step < steps; ++step) {
    float x[ROWS], y[SLOTS];
#pragma unroll
    for (int r = 0; r < ROWS; ++r) x[r] = sample.value(r) * shared.scales[visible_unit(r)] - x_mean[r];
    sample = Sample(data, data_rows, next_index);
    next_index = step + 2 < steps ? order[step + 2] : -1;
    const float cooldown = cooldowns[step];

    project(shared, w, x);
    sync_block();
#pragma unroll
    for (int s = 0; s < SLOTS; ++s)
      shared.hidden[warp][slot_column(s)] = y[s] = slopes.activate(projected(shared, s) + bh[s]) - y_mean[s];
    sync_warp();

    float products[ROWS], x1[ROWS], visible_delta[ROWS];
    Four visible_terms = {};
    reconstruct(shared, w, products);
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
      const float sum = products[r] + bv[r];
      x1[r] = output_slopes.activate(sum) - x_mean[r];
      visible_delta[r] = add_unit(visible_terms, output_slopes, sum, x1[r], x[r], x1[r]);
    }
    const float visible_term = warp_sums(visible_terms.at);
    if (lane_index() < 4) shared.visible_terms[warp].at[lane_index()] = visible_term;

    project(shared, w, x1);
    sync_block();
    float hidden_delta[SLOTS];
    Four hidden_terms = {};
#pragma unroll
    for (int s = 0; s < SLOTS; ++s) {
      const float sum = projected(shared, s) + bh[s];
      hidden_delta[s] = add_unit(hidden_terms, slopes, sum, slopes.activate(sum) - y_mean[s], y[s], y[s]);
      shared.hidden_delta[warp][slot_column(s)] = hidden_delta[s];
    }
    visible_terms = sum_fours<WARPS>(shared.visible_terms);
    hidden_terms = sum_over_cluster(shared, hidden_terms);

    const float error = visible_terms.at[MISS_SQUARES] / VISIBLE;
    const Step up = PUBLISHED ? published_step(hidden_terms, visible_terms, cooldown)
                              : rank_two_step(hidden_terms, visible_terms, adaptive, constant_step, cooldown);
    const Step down = PUBLISHED ? published_step(visible_terms, hidden_terms, cooldown) : up;
    if (block_index() == 0 && thread_index() == 0) write_log(log + step * LOG_WIDTH, error, up, down);
    if (!can_apply(error, up, down)) continue;

    float up_moves[ROWS], down_moves[ROWS];
#pragma unroll
    for (int r = 0; r < ROWS; ++r) up_moves[r] = up.size * x1[r], down_moves[r] = down.size * visible_delta[r];
#pragma unroll
    for (int c = 0; c < COLUMNS; ++c)
#pragma unroll
      for (int r = 0; r < ROWS; ++r)
        w[r][c] = w[r][c] - up_moves[r] * shared.hidden_delta[warp][c] - down_moves[r] * shared.hidden[warp][c];

    // Re-centring moves the hidden mean by this much of y, and the visible bias by the new W times that.
    constexpr float CENTRING = 1 / (1 + CENTRING_ROWS);
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
      bv[r] -= BIAS_STEP_GAIN * down_moves[r];
      if (PUBLISHED) continue;
      const float change = up_moves[r] * hidden_terms.at[CROSS] + down_moves[r] * hidden_terms.at[FACTOR_SQUARES];
      bv[r] += CENTRING * (products[r] - change);
      shared.last_up[visible_unit(r)] = up_moves[r];
      shared.last_down[visible_unit(r)] = down_moves[r];
    }
#pragma unroll
    for (int s = 0; s < SLOTS; ++s) {
      bh[s] -= BIAS_STEP_GAIN * up.size * hidden_delta[s];
      if (PUBLISHED) continue;
      y_mean[s] += CENTRING * y[s];
      if (warp == 0) shared.last_hidden[slot_column(s)] = y[s], shared.last_delta[slot_column(s)] = hidden_delta[s];
    }
    moved = true;
    last_size = up.size;
  }

  if (!moved) return;
  for_each_weight([&](int r, int c, i64 offset) { weight[offset] = w[r][c]; });
#pragma unroll
  for (int r = 0; r < ROWS; ++r)
    if (has_row(r) && block_index() == 0) visible_bias[opaque(visible_unit(r))] = bv[r];
#pragma unroll
  for (int s = 0; s < SLOTS; ++s) {
    if (warp != 0 || !has_column(slot_column(s))) continue;
    const int unit = opaque(hidden_unit(slot_column(s)));
    hidden_bias[unit] = bh[s];
    hidden_mean[unit] = y_mean[s];
  }
  if (PUBLISHED) return;
  sync_block();
  write_velocities(shared, last_size, weight_velocity, visible_velocity, hidden_velocity);
}
