// How the blocks of a cooperative launch wait for one another. All that they watch starts as zero.

// On a cache line of its own.
struct Counter {
  unsigned arrivals, padding[31];
};

// Writes made before `arrive` are seen after `wait`. Work put between the two hides the barrier's latency.
template <int BLOCK_COUNT>
struct Barrier {
  Counter& counter;
  unsigned awaited = 0;

  DEVICE void arrive() {
    sync_block();
    awaited += BLOCK_COUNT;
    if (thread_index() == 0) add_arrival(&counter.arrivals);
  }

  DEVICE void wait() const {
    if (thread_index() == 0)
      for (Patience patience; int(count_arrivals(&counter.arrivals) - awaited) < 0;) patience.spend();
    sync_block();
  }
};

// 32 bits, with a tag that says which round they are from. They need no fence and no barrier, and order nothing else.
struct Message {
  u64 word;

  DEVICE void send(unsigned contents, unsigned tag) { publish(&word, u64(tag) << 32 | contents); }
  DEVICE bool has(unsigned tag) const { return peek(&word) >> 32 == tag; }
};

// Waits for the messages first, first + STRIDE and so on, all polled at once. Those past COUNT read as zero.
template <int COUNT, int STRIDE>
DEVICE void receive(const Message* messages, int first, unsigned tag, unsigned (&contents)[ceil_div(COUNT, STRIDE)]) {
  for (Patience patience;; patience.spend()) {
    bool complete = true;
#pragma unroll
    for (int i = 0; i < ceil_div(COUNT, STRIDE); ++i) {
      const int index = first + i * STRIDE;
      const u64 word = index < COUNT ? peek(&messages[index].word) : u64(tag) << 32;
      contents[i] = unsigned(word);
      complete &= word >> 32 == tag;
    }
    if (complete) return;
  }
}

// Sums over every thread of the grid, with the same bits in all. A barrier must lie between two rounds.
template <int COUNT>
struct GridSums {
  static_assert(COUNT <= WARPS, "a warp adds up each sum");
  Message messages[COUNT][BLOCKS];

  DEVICE void add_up(float (&values)[COUNT], unsigned tag, float (&room)[WARPS + 1][WARPS]) {
    const int warp = warp_index(), lane = lane_index();
    const float of_warp = warp_sums(values);
    if (lane < COUNT) room[warp][lane] = of_warp;
    sync_block();
    if (warp < COUNT) {
      const float of_block = sum_lanes<1, WARPS>(room[lane % WARPS][warp]);
      if (lane == 0) messages[warp][block_index()].send(float_to_bits(of_block), tag);
      unsigned of_blocks[ceil_div(BLOCKS, WARP)];
      receive<BLOCKS, WARP>(messages[warp], lane, tag, of_blocks);
      float total = 0;
#pragma unroll
      for (const unsigned bits : of_blocks) total += bits_to_float(bits);
      total = sum_lanes<1, WARP>(total);
      if (lane == 0) room[WARPS][warp] = total;
    }
    sync_block();
#pragma unroll
    for (int i = 0; i < COUNT; ++i) values[i] = room[WARPS][i];
  }
};
