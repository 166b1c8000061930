// Integer helpers, and the element types that a tensor may have.
using i64 = long long;
using u64 = unsigned long long;

constexpr int WARP = 32, WARPS = THREADS / WARP;
// The side of a tensor core's left operand.
[[maybe_unused]] constexpr int TILE = 16;

DEVICE constexpr int ceil_div(int count, int size) { return (count + size - 1) / size; }
DEVICE constexpr int larger(int first, int second) { return first > second ? first : second; }
DEVICE constexpr int smaller(int first, int second) { return first < second ? first : second; }
DEVICE float not_a_number() { return bits_to_float(0x7FC00000u); }
DEVICE int lane_index() { return unsigned(thread_index()) % WARP; }
DEVICE int warp_index() { return unsigned(thread_index()) / WARP; }

// An unrolled loop, whose index may choose a register.
template <int COUNT, class Visit>
DEVICE void repeat(Visit visit) {
#pragma unroll
  for (int index = 0; index < COUNT; ++index) visit(index);
}

struct Float32 {
  using Stored = float;
  static constexpr Stored ONE = 1;
  static DEVICE float value(Stored stored) { return stored; }
};

struct Float16 {
  using Stored = unsigned short;
  static constexpr Stored ONE = 0x3C00;
  static DEVICE float value(Stored stored) { return half_to_float(stored); }
  static DEVICE unsigned pack(float low, float high) { return pack_halves(low, high); }
  static DEVICE void multiply(float (&sums)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
    multiply_halves(sums, a, b);
  }
};

struct BFloat16 {
  using Stored = unsigned short;
  static constexpr Stored ONE = 0x3F80;
  static DEVICE float value(Stored stored) { return bits_to_float(unsigned(stored) << 16); }
  static DEVICE unsigned pack(float low, float high) { return pack_bfloats(low, high); }
  static DEVICE void multiply(float (&sums)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
    multiply_bfloats(sums, a, b);
  }
};

struct UInt8 {
  using Stored = unsigned char;
  static constexpr Stored ONE = 1;
  static DEVICE float value(Stored stored) { return stored; }
};
