// Sums over a warp, over warps and over blocks. Each adds in a fixed order, so results repeat bit for bit.
struct alignas(16) Four {
  float at[4];
};

template <int COUNT>
DEVICE Four sum_fours(const Four* fours, int stride = 1) {
  Four total = {};
#pragma unroll 8  // more loads in flight would spill
  for (int k = 0; k < COUNT; ++k) {
    const Four next = fours[k * stride];
#pragma unroll
    for (int i = 0; i < 4; ++i) total.at[i] += next.at[i];
  }
  return total;
}

DEVICE constexpr int next_power_of_two(int count) { return count <= 1 ? 1 : 2 * next_power_of_two((count + 1) / 2); }

// Partner lanes each take over half of the values, until one is left.
template <int COUNT>
DEVICE float fold_lanes(const float (&values)[COUNT]) {
  if constexpr (COUNT == 1) {
    return values[0];
  } else {
    constexpr int HALF = next_power_of_two(COUNT) / 2;
    const bool upper = lane_index() & HALF;
    float kept[HALF];
#pragma unroll
    for (int i = 0; i < HALF; ++i) {
      const float low = values[i], high = i + HALF < COUNT ? values[(i + HALF) % COUNT] : 0;
      kept[i] = (upper ? high : low) + shuffle_xor(upper ? low : high, HALF);
    }
    return fold_lanes(kept);
  }
}

// The sum over the lanes whose numbers differ only in the bits from FIRST up to, but not including, END.
template <int FIRST, int END>
DEVICE float sum_lanes(float value) {
#pragma unroll
  for (int lanes = FIRST; lanes < END; lanes *= 2) value += shuffle_xor(value, lanes);
  return value;
}

// Up to 32 sums over the warp for about one shuffle each. Lane i gets sum number i % next_power_of_two(COUNT).
template <int COUNT>
DEVICE float warp_sums(const float (&values)[COUNT]) {
  return sum_lanes<next_power_of_two(COUNT), WARP>(fold_lanes(values));
}
