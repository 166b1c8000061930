// The CPU's version of fastrbm_kernels/routes/cuda/hardware.cuh, whose guard it takes.
#define FASTRBM_HARDWARE

#include <math.h>
#include <string.h>

#include <utility>

#include "fibers.h"

#define DEVICE inline
#define KERNEL static void

using emulator::grid;

// `Traffic` in __init__.py, of the last launch.
struct Traffic {
  long arrivals, copied_bytes, packed_bytes;
} traffic;

template <class To, class From>
static To same_bits(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

static int thread_index() { return grid->fiber->thread; }
static int block_index() { return grid->fiber->block; }
static int block_count() { return grid->blocks.size(); }
static void* shared_memory() { return grid->blocks[block_index()].shared.data(); }

static float bits_to_float(unsigned bits) { return same_bits<float>(bits); }
static unsigned float_to_bits(float value) { return same_bits<unsigned>(value); }
static float fast_reciprocal(float value) { return 1 / value; }
static float fast_exp2(float power) { return exp2f(power); }
static auto opaque(auto word) { return word; }

static float half_to_float(unsigned short bits) {
  static const std::vector<float> values = [] {  // a table, because the conversion may be a library call
    std::vector<float> table;
    for (int half = 0; half < 1 << 16; ++half) table.push_back(same_bits<_Float16>((unsigned short)half));
    return table;
  }();
  return values[bits];
}

static unsigned pack_halves(float low, float high) {
  traffic.packed_bytes += 4;
  return same_bits<unsigned short>(_Float16(low)) | unsigned(same_bits<unsigned short>(_Float16(high))) << 16;
}

static float bfloat_to_float(unsigned short bits) { return bits_to_float(unsigned(bits) << 16); }

static unsigned pack_bfloats(float low, float high) {
  const auto rounded = [](float value) {
    const unsigned bits = float_to_bits(value);
    return isnan(value) ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  };
  traffic.packed_bytes += 4;
  return rounded(low) | rounded(high) << 16;
}

static void sync_warp() { emulator::exchange({}); }

static void sync_block() {
  grid->progressed = true;
  emulator::wait(grid->blocks[block_index()].barrier, THREADS);
}

static void sync_cluster() {
  grid->progressed = true;
  emulator::wait(grid->cluster_barrier, CLUSTER_BLOCKS * THREADS);
}

static float shuffle_xor(float value, int lanes) {
  return bits_to_float(emulator::exchange({same_bits<unsigned>(value)})[thread_index() % 32 ^ lanes][0]);
}

static unsigned lanes_where(bool condition) {
  const auto offers = emulator::exchange({condition});
  unsigned lanes = 0;
  for (int lane = 0; lane < 32; ++lane) lanes |= offers[lane][0] << lane;
  return lanes;
}

static void let_others_run() {
  grid->turn_over = true;
  emulator::suspend();
}

static void trap() { grid->failure = "the kernel trapped"; }

static void require_alignment(const void* place, size_t bytes) {
  if (size_t(place) % bytes) grid->failure = "misaligned access";
}

static unsigned shared_offset(const void* place) { return (const char*)place - (const char*)shared_memory(); }

static void store_in_block(int block, float* place, const auto& value) {
  emulator::Block& other = grid->blocks.at(block);
  if (!other.started || other.finished == THREADS) grid->failure = "shared memory of a block that is not running";
  // Sums keep the bits of the NaN that shared memory starts as.
  if (same_bits<unsigned>(*(const float*)&value) == ~0u) grid->failure = "unwritten shared memory was read";
  require_alignment(place, sizeof value);
  memcpy(other.shared.data() + shared_offset(place), &value, sizeof value);
}

template <class Word>
static void publish(Word* place, Word word) {
  *place = word;
  grid->progressed = grid->turn_over = true;  // others get to see a layer half sent
}

static unsigned long long peek(const unsigned long long* place) { return *place; }

static void peek_four(const unsigned* place, unsigned* words) {
  require_alignment(place, 16);
  std::copy(place, place + 4, words);
}

static unsigned take_ticket(unsigned* counter) { return (*counter)++; }
static unsigned count_arrivals(const unsigned* counter) { return *counter; }

static void add_arrival(unsigned* counter) {
  ++traffic.arrivals;
  publish(counter, *counter + 1);
}

// The target is NaN from the start of a copy until the wait for it.
static void start_copy(void* to, const void* from) {
  require_alignment(to, 16);
  require_alignment(from, 16);
  memset(to, 0xFF, 16);
  traffic.copied_bytes += 16;
  grid->fiber->copies.push_back({to, from});
}

static void wait_for_copies() {
  for (const emulator::Copy& copy : grid->fiber->copies) memcpy(copy.to, copy.from, 16);
  grid->fiber->copies.clear();
}

// ldmatrix.x4. Of each matrix, or of its transpose, lane 4g + t gets places 2t and 2t + 1 of row g.
template <bool TRANSPOSED>
[[gnu::noinline]] static void load_matrices(unsigned (&pairs)[4], const void* row) {
  require_alignment(row, 16);
  const auto offers = emulator::exchange({shared_offset(row)});
  const char* memory = static_cast<const char*>(shared_memory());
  const int g = thread_index() % 32 / 4, t = thread_index() % 4;
  for (int matrix = 0; matrix < 4; ++matrix) {
    const auto element = [&](int place) {
      const auto* numbers = (const unsigned short*)(memory + offers[8 * matrix + (TRANSPOSED ? place : g)][0]);
      return unsigned(numbers[TRANSPOSED ? g : place]);
    };
    pairs[matrix] = element(2 * t) | element(2 * t + 1) << 16;
  }
}

// mma.m16n8k16. Lane 4g + t holds, of A and of the sums, rows g and g + 8, and of B column g. Along the other
// axis it holds places 2t and 2t + 1, and of A and B also those 8 further on.
template <float (*VALUE)(unsigned short)>
[[gnu::noinline]] static void multiply(float (&sums)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
  const auto offers = emulator::exchange({a[0], a[1], a[2], a[3], b[0], b[1]});
  const int g = thread_index() % 32 / 4, t = thread_index() % 4;
  for (int k = 0; k < 16; ++k) {
    const int holder = k % 8 / 2, shift = k % 2 * 16;
    for (int i = 0; i < 4; ++i)
      sums[i] += VALUE(offers[4 * g + holder][i / 2 + k / 8 * 2] >> shift) *
                 VALUE(offers[4 * (2 * t + i % 2) + holder][4 + k / 8] >> shift);
  }
}

constexpr auto multiply_halves = multiply<half_to_float>, multiply_bfloats = multiply<bfloat_to_float>;

// Takes the arguments as the driver does, by address, but refuses those whose size is not the parameter's.
template <class... Parameters>
static const char* emulate(void (*kernel)(Parameters...), int blocks, int shared_bytes, unsigned seed, int count,
                           void** arguments, const int* sizes) {
  if (std::vector<int>(sizes, sizes + count) != std::vector<int>{sizeof(Parameters)...}) return "wrong arguments";
  if (CLUSTER_BLOCKS > 1 && blocks != CLUSTER_BLOCKS) return "only a grid of one cluster is emulated";
  traffic = {};
  return emulator::run(blocks, shared_bytes, seed, [&] {
    [&]<size_t... I>(std::index_sequence<I...>) {
      kernel(*static_cast<Parameters*>(arguments[I])...);
    }(std::index_sequence_for<Parameters...>());
  });
}
