// A layer's binary states on their way between the members of a team, as messages of 32 bits.
//
// One mailbox for each layer is enough. No member can redraw a patch before it has the whole of the other layer for
// those rows, and whoever drew that had finished reading.
template <class Layer>
struct Mailbox {
  // A message stands for 16 neighbouring pairs of a Tile: their first numbers in its low half, the others in its high.
  static constexpr int TILE_MESSAGES = 8, CHUNK_MESSAGES = CHUNK_TILES * Layer::TILES * TILE_MESSAGES;
  Message messages[ROW_TILES * Layer::TILES * TILE_MESSAGES];

  DEVICE void send(Patch patch, const Four& states, unsigned tag) {
    unsigned lanes[4];
    repeat<4>([&](int place) { lanes[place] = lanes_where(states.at[place] != 0); });
    const int lane = lane_index(), shift = 16 * (lane % 2);
    const unsigned firsts = (lane < 2 ? lanes[0] : lanes[2]) >> shift;
    const unsigned seconds = (lane < 2 ? lanes[1] : lanes[3]) >> shift;
    const int first_message = (patch.row_tile * 2 * Layer::TILES + patch.strip) * (TILE_MESSAGES / 2);
    if (lane < 4) messages[first_message + lane].send((firsts & 0xFFFF) | seconds << 16, tag);
  }

  // The block waits for a chunk, and writes it to shared memory as tiles of zeros and ones.
  DEVICE void receive_into(Tile* tiles, int chunk, unsigned tag) const {
    struct alignas(16) Pairs {
      unsigned at[4];
    };
    const int thread = opaque(thread_index());
    unsigned contents[ceil_div(CHUNK_MESSAGES, THREADS)];
    receive<CHUNK_MESSAGES, THREADS>(messages + chunk * CHUNK_MESSAGES, thread, tag, contents);
    repeat<ceil_div(CHUNK_MESSAGES, THREADS)>([&](int held) {
      const int message = thread + held * THREADS;
      if (message >= CHUNK_MESSAGES) return;
      repeat<4>([&](int turn) {
        const int quarter = (turn + thread / 2) & 3;  // staggered, so that neighbouring lanes write to other banks
        const unsigned bits = contents[held] >> 4 * quarter;
        Pairs pairs;
        repeat<4>([&](int pair) { pairs.at[pair] = (bits >> pair & 0x10001u) * Operand::ONE; });
        reinterpret_cast<Pairs*>(tiles)[4 * message + quarter] = pairs;
      });
    });
  }
};
