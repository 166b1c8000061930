// Integer helpers, and the element types that a tensor may have.
using i64 = long long;
using u64 = unsigned long long;

constexpr int WARP = 32;

DEVICE constexpr int ceil_div(int count, int size) { return (count + size - 1) / size; }
DEVICE int lane_index() { return unsigned(thread_index()) % WARP; }
DEVICE int warp_index() { return unsigned(thread_index()) / WARP; }

struct Float32 {
  using Stored = float;
  static constexpr Stored ONE = 1;
  static DEVICE float value(Stored stored) { return stored; }
};

struct Float16 {
  using Stored = unsigned short;
  static constexpr Stored ONE = 0x3C00;
  static DEVICE float value(Stored stored) { return half_to_float(stored); }
};

struct BFloat16 {
  using Stored = unsigned short;
  static constexpr Stored ONE = 0x3F80;
  static DEVICE float value(Stored stored) { return bits_to_float(unsigned(stored) << 16); }
};

struct UInt8 {
  using Stored = unsigned char;
  static constexpr Stored ONE = 1;
  static DEVICE float value(Stored stored) { return stored; }
};
