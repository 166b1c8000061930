// What the step rules of the ReLU RBM do with their sums, however those were made. reference/adaptive.py defines them.
constexpr float BIAS_STEP_GAIN = PUBLISHED ? 1 : BIAS_GAIN;

struct Slopes {
  float positive, negative;
  DEVICE float at(float sum) const { return sum >= 0 ? positive : negative; }
  DEVICE float activate(float sum) const { return at(sum) * sum; }
};

struct Step {
  float size, numerator, denominator;
  DEVICE bool is_finite() const { return isfinite(size) && isfinite(numerator) && isfinite(denominator); }
};

DEVICE float ratio(float numerator, float denominator) { return denominator > 0 ? numerator / denominator : 0; }

// One layer's step under the published rule.
DEVICE Step layer_step(float numerator, float denominator, float cooldown) {
  return {ratio(numerator, denominator) * cooldown, numerator, denominator};
}

// The stable rule, or with `adaptive` false the constant one.
DEVICE Step joint_step(float numerator, float denominator, float squared_length, bool adaptive, float constant_step,
                       float cooldown) {
  const float size = adaptive ? STEP_FRACTION * ratio(numerator, denominator) : constant_step;
  const float length = sqrtf(squared_length);  // NaN if rounding took it below 0, and then the bound does not apply
  const float bounded = size * length > LONGEST_MOVE ? LONGEST_MOVE / length : size;
  return {bounded * cooldown, numerator, adaptive ? denominator : 0};
}

// The sums of a step can overflow where those of its error do not.
DEVICE bool can_apply(float error, Step up, Step down) { return isfinite(error) && up.is_finite() && down.is_finite(); }

DEVICE void write_log(float* row, float error, Step up, Step down) {
  row[LOG_ERROR] = can_apply(error, up, down) ? error : bits_to_float(0x7FC00000);  // NaN marks a skipped step
  row[LOG_STEPS] = up.size;
  row[LOG_STEPS + 1] = down.size;
  row[LOG_NUMERATORS] = up.numerator;
  row[LOG_NUMERATORS + 1] = down.numerator;
  row[LOG_DENOMINATORS] = up.denominator;
  row[LOG_DENOMINATORS + 1] = down.denominator;
}
