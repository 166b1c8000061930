// The rows of each step: near-equal slices of `order`, the longer ones first.
struct Batches {
  const DATA::Stored* data;
  i64 data_rows;
  const i64* order;
  int steps, shorter_rows, longer_batches;

  // None after the last step.
  DEVICE int rows(int step) const { return step < steps ? shorter_rows + (step < longer_batches) : 0; }

  // Calls visit(patch, values) for this warp's patches of the visible layer. Padding reads as 0, and a row outside the
  // data as NaN. Values are loaded one by one, since a row may start at any address.
  template <class Visit>
  DEVICE void gather(int step, Visit visit) const {
    const int count = rows(step);
    const i64* indices = order + i64(step) * shorter_rows + smaller(step, longer_batches);
    Down::for_each_patch(count, [&](Patch patch) {
      i64 index[2];
      repeat<2>([&](int half) { index[half] = patch.row(2 * half) < count ? indices[patch.row(2 * half)] : -1; });
      DATA::Stored stored[4];
      bool exists[4];
      repeat<4>([&](int place) {
        exists[place] = u64(index[place / 2]) < u64(data_rows) && patch.column(place) < VISIBLE;
        stored[place] = exists[place] ? data[index[place / 2] * VISIBLE + patch.column(place)] : 0;
      });
      Four values;
      repeat<4>([&](int place) {
        const bool is_missing = Down::is_inside(patch, place, count) && !exists[place];
        values.at[place] = is_missing ? not_a_number() : DATA::value(stored[place]);
      });
      visit(patch, values);
    });
  }
};
