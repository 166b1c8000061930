// Small-batch steps of the ReLU RBM, many in one launch. reference/adaptive.py defines them.
//
// W and its velocity stay in the registers of the shards. A step is three passes, the gradient, two passes with the
// gradient in place of W for the step size, and the move. Five barriers and one round of messages lie between them.
#include "hardware.cuh"
#include "numbers.cuh"
#include "patience.cuh"
#include "reductions.cuh"
#include "exchange.cuh"
#include "tiles.cuh"
#include "passes.cuh"
#include "shards.cuh"
#include "batches.cuh"
#include "rules.cuh"

// The published rule keeps the two layers' gradients apart.
constexpr int GRADIENTS = PUBLISHED ? 2 : 1;

// A step's sums over the grid. A pair is (hidden, visible), and a rule has either the crosses or the two after them.
enum Sum { MISS_SQUARES, EFFECT_SQUARES, EFFECT_CROSSES = 3, WEIGHT_SQUARES = 3, BIAS_SQUARES, SUM_COUNT };
using Sums = float[SUM_COUNT];

// What a lane leaves for itself from one pass to a later one, in fp32. Only the published rule has the last two.
enum Note { TARGET, TARGET_SLOPE, RESIDUAL };

template <class Layer>
struct LayerScratch {
  // The factor is what the layer gives to the other's gradient: the first hidden pass, or the reconstruction.
  typename Layer::Activations factor, delta;
  Four notes[PUBLISHED ? 3 : 1][ROW_TILES][2 * Layer::SPAN][WARP];
  float bias_gradient[Layer::SPAN * TILE];

  DEVICE Four& note(Note kind, Patch patch) { return notes[kind][patch.row_tile][patch.strip][lane_index()]; }
};

struct Scratch {
  Weights weight, gradients[GRADIENTS];
  Visible::Activations batch;
  Counter grid, teams[ceil_div(BLOCKS, MEMBERS)];
  LayerScratch<Visible> visible;
  LayerScratch<Hidden> hidden;
  Changes<Visible, Hidden::PARTS> visible_bias;
  Changes<Hidden, 1> hidden_bias, hidden_mean;
  alignas(16) GridSums<SUM_COUNT> sums;
};
static_assert(sizeof(Scratch) == SCRATCH_BYTES, "steps.py must agree");

DEVICE void gather(Scratch& scratch, const Batches& batches, int step, const float* scale) {
  batches.gather(step, [&](Patch patch, Four values) {
    repeat<4>([&](int place) {
      if (Down::is_inside(patch, place, batches.rows(step)))
        values.at[place] = fmaf(values.at[place], scale[patch.column(place)], -Down::mean(patch, place));
    });
    scratch.batch.store(patch, values);
    scratch.visible.note(TARGET, patch) = values;
  });
}

// Adds the biases to `sums`, and returns the centred outputs.
template <class Pass>
DEVICE Four activate(Patch patch, Four& sums, Slopes slopes, int rows) {
  Four outputs;
  repeat<4>([&](int place) {
    sums.at[place] += Pass::bias(patch, place);
    const float output = slopes.activate(sums.at[place]) - Pass::mean(patch, place);
    outputs.at[place] = Pass::is_inside(patch, place, rows) ? output : 0;
  });
  return outputs;
}

DEVICE void first_pass(Scratch& scratch, Slopes slopes, int rows) {
  const auto prepare = [](Patch) { return Nothing{}; };
  Up::multiply(rows, Up::copied_from(scratch.batch, true), prepare, [&](Patch patch, Four sums, Nothing) {
    const Four outputs = activate<Up>(patch, sums, slopes, rows);
    scratch.hidden.factor.store(patch, outputs);
    scratch.hidden.note(TARGET, patch) = outputs;
  });
}

// The second or third pass, which is compared with its targets. Calls visit(patch, outputs, misses).
template <class Pass, class Layer, class Source, class Visit>
DEVICE void compare(LayerScratch<Layer>& layer, LayerScratch<Source>& source, Slopes slopes, int rows, Visit visit) {
  const auto recall = [&](Patch patch) { return layer.note(TARGET, patch); };
  Pass::multiply(rows, Pass::copied_from(source.factor), recall, [&](Patch patch, Four sums, const Four& targets) {
    const Four outputs = activate<Pass>(patch, sums, slopes, rows);
    Four misses, deltas, target_slopes, residuals;
    repeat<4>([&](int place) {
      misses.at[place] = outputs.at[place] - targets.at[place];
      deltas.at[place] = PUBLISHED ? slopes.at(sums.at[place]) * misses.at[place] : misses.at[place];
      target_slopes.at[place] = slopes.at(targets.at[place]);
      residuals.at[place] = target_slopes.at[place] * sums.at[place] - targets.at[place];
    });
    layer.delta.store(patch, deltas);
    if constexpr (PUBLISHED) {
      layer.note(TARGET_SLOPE, patch) = target_slopes;
      layer.note(RESIDUAL, patch) = residuals;
    }
    visit(patch, outputs, misses);
  });
}

// What a step of size one would do to a layer's sums. `side` is the layer's place in a pair.
template <class Pass, class Layer, class Source>
DEVICE void measure_effect(LayerScratch<Layer>& layer, LayerScratch<Source>& source, int rows, int side, Sums& totals) {
  struct Recalled {
    float bias_gradients[2];
    Four target_slopes, residuals;
  };
  const auto recall = [&](Patch patch) {
    Recalled recalled = {{layer.bias_gradient[patch.column(0)], layer.bias_gradient[patch.column(1)]}};
    if constexpr (PUBLISHED) {
      recalled.target_slopes = layer.note(TARGET_SLOPE, patch);
      recalled.residuals = layer.note(RESIDUAL, patch);
    }
    return recalled;
  };
  const float per_row = 1.0f / rows;
  const auto finish = [&](Patch patch, const Four& sums, const Recalled& recalled) {
    repeat<4>([&](int place) {
      if (!Pass::is_inside(patch, place, rows)) return;
      const float change = sums.at[place] + BIAS_STEP_GAIN * recalled.bias_gradients[place % 2];
      const float effect = change * (PUBLISHED ? recalled.target_slopes.at[place] : per_row);
      totals[EFFECT_SQUARES + side] += effect * effect;
      if constexpr (PUBLISHED) totals[EFFECT_CROSSES + side] += effect * recalled.residuals.at[place];
    });
  };
  Pass::multiply(rows, Pass::copied_from(source.factor, KEEPS_INPUTS), recall, finish);
}

// Sums over the batch, not means.
struct Gradient {
  Part weights[GRADIENTS];  // of the hidden layer first
  Margins biases;
  HiddenMargin hidden_total;

  DEVICE void add_visible_term(Scratch& scratch, int rows) {
    const Margins sums = weights[GRADIENTS - 1].add_statistics(scratch.visible.delta, scratch.hidden.factor, rows);
    biases.visible = sums.visible;
    hidden_total = sums.hidden;
  }

  DEVICE void add_hidden_term(Scratch& scratch, int rows) {
    biases.hidden = weights[0].add_statistics(scratch.visible.factor, scratch.hidden.delta, rows).hidden;
  }

  DEVICE void publish_to(Scratch& scratch) const {
    repeat<GRADIENTS>([&](int side) { weights[side].publish_to(scratch.gradients[side]); });
    biases.visible.store(scratch.visible.bias_gradient);
    biases.hidden.store(scratch.hidden.bias_gradient);
  }

  DEVICE void add_squares(Sums& totals) {
    for_each_weight([&](int row, int column) {
      totals[WEIGHT_SQUARES] += weights[0](row, column) * weights[0](row, column);
    });
    totals[BIAS_SQUARES] = biases.visible.squares_counted_once() + biases.hidden.squares_counted_once();
  }
};

DEVICE Step choose_step(const Sums& totals, int side, int rows, bool adaptive, float constant_step, float cooldown) {
  if (PUBLISHED) return layer_step(totals[EFFECT_CROSSES + side], totals[EFFECT_SQUARES + side], cooldown);
  const float per_row = 1.0f / rows;
  const float squared_length = totals[WEIGHT_SQUARES] * per_row * per_row;
  const float numerator = (totals[WEIGHT_SQUARES] + BIAS_GAIN * totals[BIAS_SQUARES]) * per_row;
  const float denominator = totals[EFFECT_SQUARES] + totals[EFFECT_SQUARES + 1];
  return joint_step(numerator, denominator, squared_length, adaptive, constant_step, cooldown);
}

// A lane's part of the model. The biases belong to the passes, which are told how they change.
struct Model {
  Part weight, weight_velocity;
  Margins bias_velocity;

  DEVICE void move(Scratch& scratch, Gradient& gradient, Step up, Step down, int rows) {
    const float momentum = rows == 1 ? 0 : fminf(MOST_MOMENTUM, rows / (rows + MOMENTUM_ROWS));
    const float rate = up.size / rows;
    const auto accelerated = [&](float& velocity, float move) {
      velocity = momentum * velocity + move;
      return -(move + momentum * velocity);
    };
    const auto bias_change = [&](float& velocity, float direction, Step step) {
      return PUBLISHED ? -step.size * direction : accelerated(velocity, BIAS_GAIN * rate * direction);
    };

    Margins changes;
    HiddenMargin shift;
    const float centring = PUBLISHED ? 0 : 1 / (rows + CENTRING_ROWS);
    repeat<PART_ROWS>([&](int row) {
      changes.visible.at[row] = bias_change(bias_velocity.visible.at[row], gradient.biases.visible.at[row], down);
    });
    repeat<PART_COLUMNS>([&](int column) {
      changes.hidden.at[column] = bias_change(bias_velocity.hidden.at[column], gradient.biases.hidden.at[column], up);
      shift.at[column] = centring * gradient.hidden_total.at[column];
    });

    VisibleMargin recentring = {};  // the new W times the shift of the hidden mean
    for_each_weight([&](int row, int column) {
      const float direction = gradient.weights[0](row, column);
      float& value = weight(row, column);
      if (PUBLISHED) value -= up.size * direction + down.size * gradient.weights[GRADIENTS - 1](row, column);
      else value += accelerated(weight_velocity(row, column), rate * direction);
      recentring.at[row] += value * shift.at[column];
    });

    weight.publish_to(scratch.weight);
    recentring.publish_term(scratch.visible_bias, changes.visible);
    changes.hidden.store(scratch.hidden_bias.terms[0]);
    shift.store(scratch.hidden_mean.terms[0]);
  }
};

DEVICE void absorb_hidden_changes(const Scratch& scratch) {
  Up::absorb(Up::biases(), scratch.hidden_bias);
  Up::absorb(Up::means(), scratch.hidden_mean);
}

KERNEL steps(const DATA::Stored* data, i64 data_rows, const i64* order, const float* cooldowns, i64 step_count,
             float* weight, float* visible_bias, float* hidden_bias, float* weight_velocity, float* visible_velocity,
             float* hidden_velocity, const float* visible_mean, float* hidden_mean, const float* data_scale,
             float positive_slope, float negative_slope, float positive_output_slope, float negative_output_slope,
             i64 adaptive, float constant_step, float* log, i64 shorter_rows, i64 longer_batches, Scratch* cleared) {
  Scratch& scratch = *cleared;
  const Batches batches = {data, data_rows, order, int(step_count), int(shorter_rows), int(longer_batches)};
  const Slopes slopes = {positive_slope, negative_slope};
  const Slopes output_slopes = {positive_output_slope, negative_output_slope};
  Barrier<BLOCKS> grid = {scratch.grid};
  Barrier<MEMBERS> team = {scratch.teams[team_index()]};

  Model model = {};
  if (has_shard()) {
    model.weight = Part::load(weight);
    model.weight.publish_to(scratch.weight);
    if (!PUBLISHED) {
      model.weight_velocity = Part::load(weight_velocity);
      model.bias_velocity = {VisibleMargin::load(visible_velocity), HiddenMargin::load(hidden_velocity)};
    }
  }
  Up::load(Up::biases(), hidden_bias);
  Up::load(Up::means(), hidden_mean);
  Down::load(Down::biases(), visible_bias);
  Down::load(Down::means(), visible_mean);
  sync_block();
  gather(scratch, batches, 0, data_scale);
  grid.arrive();
  grid.wait();
  if (Up::has_work(batches.rows(0))) Up::fetch_inputs(scratch.batch, team_index());

  bool moved = false;
#pragma unroll 1
  for (int step = 0; step < batches.steps; ++step) {
    const int rows = batches.rows(step);
    const float cooldown = cooldowns[step];
    Sums totals = {};

    Up::fetch_weights(scratch.weight, rows);
    if (moved) absorb_hidden_changes(scratch);
    first_pass(scratch, slopes, rows);
    if (team_index() < TEAMS) {
      team.arrive();
      Down::fetch_weights(scratch.weight, rows);
      if (moved) Down::absorb(Down::biases(), scratch.visible_bias);
      team.wait();
    }

    const auto reconstructed = [&](Patch patch, const Four& outputs, const Four& misses) {
      scratch.visible.factor.store(patch, outputs);
      repeat<4>([&](int place) { totals[MISS_SQUARES] += misses.at[place] * misses.at[place]; });
    };
    compare<Down>(scratch.visible, scratch.hidden, output_slopes, rows, reconstructed);
    grid.arrive();  // not just the team, so that half of the gradient can be summed during the next barrier
    gather(scratch, batches, step + 1, data_scale);
    grid.wait();

    compare<Up>(scratch.hidden, scratch.visible, slopes, rows, [](Patch, const Four&, const Four&) {});
    Gradient gradient = {};
    grid.arrive();
    if (has_shard()) gradient.add_visible_term(scratch, rows);
    grid.wait();
    if (has_shard()) gradient.add_hidden_term(scratch, rows);

    if (PUBLISHED || adaptive) {
      if (has_shard()) gradient.publish_to(scratch);
      grid.arrive();
      grid.wait();
      Up::fetch_weights(scratch.gradients[0], rows);
      Down::fetch_weights(scratch.gradients[GRADIENTS - 1], rows);
      measure_effect<Up>(scratch.hidden, scratch.visible, rows, 0, totals);
      measure_effect<Down>(scratch.visible, scratch.hidden, rows, 1, totals);
    }
    if (!PUBLISHED) gradient.add_squares(totals);
    scratch.sums.add_up(totals, step + 1, shared().grid_sums);

    const float error = totals[MISS_SQUARES] / (float(rows) * VISIBLE);
    const Step up = choose_step(totals, 0, rows, adaptive, constant_step, cooldown);
    const Step down = choose_step(totals, 1, rows, adaptive, constant_step, cooldown);
    moved = can_apply(error, up, down);
    if (moved && has_shard()) model.move(scratch, gradient, up, down, rows);
    grid.arrive();
    if (Up::has_work(batches.rows(step + 1))) Up::fetch_inputs(scratch.batch, team_index());
    if (block_index() == 0 && thread_index() == THREADS - 1) write_log(log + i64(step) * LOG_WIDTH, error, up, down);
    grid.wait();
  }

  if (moved) {
    absorb_hidden_changes(scratch);
    Down::absorb(Down::biases(), scratch.visible_bias);
  }
  sync_block();
  Up::store(Up::biases(), hidden_bias);
  Down::store(Down::biases(), visible_bias);
  if (!PUBLISHED) Up::store(Up::means(), hidden_mean);
  if (!has_shard()) return;
  model.weight.store(weight);
  if (PUBLISHED) return;
  model.weight_velocity.store(weight_velocity);
  model.bias_velocity.visible.store(visible_velocity);
  model.bias_velocity.hidden.store(hidden_velocity);
}
