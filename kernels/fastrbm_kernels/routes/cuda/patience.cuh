// Bounds a loop that polls global memory, so that a lost block ends the launch with an error and not a hung card.
// It counts polls and not time, because a launch that the driver has set aside for a while has not failed.
struct Patience {
  unsigned polls = 0;

  DEVICE void spend() {
    if (++polls == MOST_POLLS) trap();
    let_others_run();
  }
};
