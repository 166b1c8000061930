// Runs a grid on one CPU thread, with a fiber for each GPU thread.
//
// Warps take turns in a random order, and each runs as far ahead as the barriers let it, so a missing barrier
// shows as a wrong result. Shared memory starts as NaN, and is checked for writes past its end.
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <functional>
#include <memory>
#include <random>
#include <vector>

namespace emulator {

constexpr int LANES = 32, STACK_BYTES = 32 * 1024, GUARD_BYTES = 64 * 1024, MOST_IDLE_ROUNDS = 200;

struct Barrier {
  int arrived = 0;
  long opened = 0;
};

struct Copy {
  void* to;
  const void* from;
};

struct Fiber {
  int block, thread;
  bool started = false, finished = false;
  Barrier* barrier = nullptr;  // it sleeps until this has opened `awaited` times
  long awaited = 0;
  std::vector<Copy> copies;  // started, and not yet waited for
  jmp_buf context;
};

struct Warp {
  Fiber fibers[LANES];
  Barrier barrier;
  unsigned offers[2][LANES][6];  // two sets, since a lane may make its next offer while others read the last
};

struct Block {
  Barrier barrier;
  int started = 0, finished = 0;
  std::vector<unsigned char> shared;
};

struct Grid {
  std::vector<Block> blocks;
  std::vector<Warp> warps;
  std::function<void()> kernel;
  std::unique_ptr<char[]> stacks;
  Barrier cluster_barrier;
  Warp* warp = nullptr;
  Fiber* fiber = nullptr;
  bool turn_over = false, progressed = false;
  const char* failure = nullptr;
  jmp_buf scheduler;
};

static Grid* grid;

// Unlike swapcontext, these jumps make no system call.
static void suspend() {
  if (!_setjmp(grid->fiber->context)) _longjmp(grid->scheduler, 1);
}

static void wait(Barrier& barrier, int threads) {
  if (++barrier.arrived == threads) {
    barrier.arrived = 0, ++barrier.opened;
  } else {
    grid->fiber->barrier = &barrier, grid->fiber->awaited = barrier.opened + 1;
    suspend();
  }
}

// Every lane offers some words, and gets those of all lanes.
static auto exchange(std::initializer_list<unsigned> words) {
  auto* offers = grid->warp->offers[grid->warp->barrier.opened % 2];
  std::copy(words.begin(), words.end(), offers[grid->fiber->thread % LANES]);
  wait(grid->warp->barrier, LANES);
  return offers;
}

static void fiber_main() {
  ++grid->blocks[grid->fiber->block].started;
  grid->kernel();
  if (!grid->fiber->copies.empty()) grid->failure = "a thread ended with copies under way";
  ++grid->blocks[grid->fiber->block].finished;
  grid->fiber->finished = grid->progressed = true;
  _longjmp(grid->scheduler, 1);
}

[[gnu::noinline]] static void resume(Fiber& fiber) {
  grid->fiber = &fiber;
  if (_setjmp(grid->scheduler)) return;
  if (fiber.started) _longjmp(fiber.context, 1);
  fiber.started = true;
  ucontext_t start;
  getcontext(&start);
  start.uc_stack.ss_sp = &grid->stacks[size_t(fiber.block * THREADS + fiber.thread) * STACK_BYTES];
  start.uc_stack.ss_size = STACK_BYTES;
  makecontext(&start, fiber_main, 0);
  setcontext(&start);
}

static void take_turn(Warp& warp) {
  grid->warp = &warp;
  grid->turn_over = false;
  for (bool ran = true; ran && !grid->turn_over;) {
    ran = false;
    for (Fiber& fiber : warp.fibers)
      if (!fiber.finished && (!fiber.barrier || fiber.barrier->opened >= fiber.awaited)) resume(fiber), ran = true;
  }
}

// Returns what went wrong, or null.
static const char* run(int blocks, int shared_bytes, unsigned seed, std::function<void()> kernel) {
  Grid state{std::vector<Block>(blocks), std::vector<Warp>(blocks * THREADS / LANES), kernel,
             std::unique_ptr<char[]>(new char[size_t(blocks) * THREADS * STACK_BYTES])};
  grid = &state;
  for (Block& block : state.blocks) block.shared.assign(shared_bytes + GUARD_BYTES, 0xFF);
  for (int i = 0; i < blocks * THREADS; ++i) state.warps[i / LANES].fibers[i % LANES] = {i / THREADS, i % THREADS};

  std::mt19937 random(seed);
  const auto running = [](const Block& block) { return block.finished < THREADS; };
  for (int idle = 0; std::any_of(state.blocks.begin(), state.blocks.end(), running); ++idle) {
    for (size_t turn = 0; turn < state.warps.size(); ++turn) take_turn(state.warps[random() % state.warps.size()]);
    if (state.failure) return state.failure;
    if (state.progressed) idle = 0, state.progressed = false;
    if (idle > MOST_IDLE_ROUNDS) return "the kernel hangs";
  }
  for (Block& block : state.blocks)
    if (std::count(block.shared.begin() + shared_bytes, block.shared.end(), 0xFF) != GUARD_BYTES)
      return "shared memory was written past its end";
  return nullptr;
}

}  // namespace emulator
