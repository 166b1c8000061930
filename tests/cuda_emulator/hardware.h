// The CPU's version of fastrbm_kernels/cuda/hardware.cuh, whose guard it takes.
#define FASTRBM_HARDWARE

#include <math.h>
#include <string.h>

#include <utility>

#include "fibers.h"

#define DEVICE inline
#define KERNEL static void

using emulator::grid;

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
  return same_bits<unsigned short>(_Float16(low)) | unsigned(same_bits<unsigned short>(_Float16(high))) << 16;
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

static bool all_lanes(bool condition) {
  const auto offers = emulator::exchange({condition});
  const bool all = std::all_of(offers, offers + 32, [](const auto& offer) { return offer[0]; });
  grid->turn_over |= !all;  // the warp is waiting for another
  return all;
}

static void store_in_block(int block, float* place, const auto& value) {
  emulator::Block& other = grid->blocks.at(block);
  if (!other.started || other.finished == THREADS) grid->failure = "shared memory of a block that is not running";
  if (size_t(place) % sizeof value) grid->failure = "misaligned store";
  memcpy(other.shared.data() + ((char*)place - (char*)shared_memory()), &value, sizeof value);
}

static void publish(unsigned* place, unsigned word) {
  *place = word;
  grid->progressed = grid->turn_over = true;  // others get to see a layer half sent
}

static void peek_four(const unsigned* place, unsigned* words) {
  if (size_t(place) % 16) grid->failure = "misaligned load";
  std::copy(place, place + 4, words);
}

static unsigned take_ticket(unsigned* counter) { return (*counter)++; }

// mma.m16n8k16. Lane 4g + t holds, of A and of the sums, rows g and g + 8, and of B column g. Along the other
// axis it holds places 2t and 2t + 1, and of A and B also those 8 further on.
[[gnu::noinline]] static void multiply_tiles(float (&sums)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
  const auto offers = emulator::exchange({a[0], a[1], a[2], a[3], b[0], b[1]});
  const auto element = [&](int g, int k, int word) {
    return half_to_float(offers[4 * g + k % 8 / 2][word] >> k % 2 * 16);
  };
  const int lane = thread_index() % 32;
  for (int i = 0; i < 4; ++i) {
    const int row = lane / 4 + i / 2 * 8, column = lane % 4 * 2 + i % 2;
    for (int k = 0; k < 16; ++k) sums[i] += element(row % 8, k, row / 8 + k / 8 * 2) * element(column, k, 4 + k / 8);
  }
}

// Takes the arguments as the driver does, by address, but refuses those whose size is not the parameter's.
template <class... Parameters>
static const char* emulate(void (*kernel)(Parameters...), int blocks, int shared_bytes, unsigned seed, int count,
                           void** arguments, const int* sizes) {
  if (std::vector<int>(sizes, sizes + count) != std::vector<int>{sizeof(Parameters)...}) return "wrong arguments";
  if (CLUSTER_BLOCKS > 1 && blocks != CLUSTER_BLOCKS) return "only a grid of one cluster is emulated";
  return emulator::run(blocks, shared_bytes, seed, [&] {
    [&]<size_t... I>(std::index_sequence<I...>) {
      kernel(*static_cast<Parameters*>(arguments[I])...);
    }(std::index_sequence_for<Parameters...>());
  });
}
