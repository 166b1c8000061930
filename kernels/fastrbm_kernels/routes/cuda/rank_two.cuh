// The sums of every step rule for a batch of one row.
//
// With y the hidden units and x1 the reconstruction, both centred, W moves along
//     hidden step * x1 (x) hidden delta  +  visible step * visible delta (x) y.
// That has rank 2, so every norm in the step size comes from four sums over each layer.
// A layer's `factor` is what it gives to the other layer's term: y or x1.
enum Term { FACTOR_SQUARES, CROSS, DELTA_SQUARES, MISS_SQUARES };

// Adds one unit to its layer's terms, and returns its delta.
DEVICE float add_unit(Four& terms, Slopes slopes, float sum, float output, float target, float factor) {
  const float miss = output - target, delta = PUBLISHED ? slopes.at(sum) * miss : miss;
  const float target_slope = PUBLISHED ? slopes.at(target) : 1, effect = target_slope * delta;
  terms.at[FACTOR_SQUARES] += factor * factor;
  terms.at[CROSS] += effect * (PUBLISHED ? target_slope * sum - target : factor);
  terms.at[DELTA_SQUARES] += effect * effect;
  terms.at[MISS_SQUARES] += miss * miss;
  return delta;
}

DEVICE Step published_step(const Four& own, const Four& other, float cooldown) {
  const float gain = other.at[FACTOR_SQUARES] + 1;
  return layer_step(gain * own.at[CROSS], gain * gain * own.at[DELTA_SQUARES], cooldown);
}

// The squared length of what a unit step does to one layer's sums: gain * delta + other's cross * factor.
DEVICE float squared_effect(const Four& own, const Four& other) {
  const float gain = other.at[FACTOR_SQUARES] + BIAS_GAIN, cross = other.at[CROSS];
  return gain * (gain * own.at[DELTA_SQUARES] + 2 * cross * own.at[CROSS]) + cross * cross * own.at[FACTOR_SQUARES];
}

DEVICE Step rank_two_step(const Four& hidden, const Four& visible, bool adaptive, float constant_step, float cooldown) {
  const float squared_length = visible.at[FACTOR_SQUARES] * hidden.at[DELTA_SQUARES] +
                               hidden.at[FACTOR_SQUARES] * visible.at[DELTA_SQUARES] +
                               2 * hidden.at[CROSS] * visible.at[CROSS];
  const float numerator = squared_length + BIAS_GAIN * (hidden.at[DELTA_SQUARES] + visible.at[DELTA_SQUARES]);
  const float denominator = squared_effect(hidden, visible) + squared_effect(visible, hidden);
  return joint_step(numerator, denominator, squared_length, adaptive, constant_step, cooldown);
}
