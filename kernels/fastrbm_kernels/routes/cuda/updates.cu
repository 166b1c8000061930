// Updates of the Bernoulli RBM from persistent chains, many in one launch. reference/weighted.py defines them.
//
// W and the chains' average stay in the registers of the shards. The sweeps send their states as bits and need no
// barrier, so an update has two: one before the statistics are summed, and one before the new W is read.
#include "hardware.cuh"
#include "numbers.cuh"
#include "patience.cuh"
#include "philox.cuh"
#include "reductions.cuh"
#include "exchange.cuh"
#include "tiles.cuh"
#include "passes.cuh"
#include "shards.cuh"
#include "batches.cuh"
#include "mailbox.cuh"

template <class Layer, class Other>
struct LayerScratch {
  typename Layer::Activations chains;  // after an update's last sweep
  Changes<Layer, Other::PARTS> bias;
  Mailbox<Layer> mailbox;
};

struct Scratch {
  Weights weight;
  Visible::Activations batches[2];  // the next is gathered while this one is in use
  Hidden::Activations batch_probabilities;
  Counter grid;
  LayerScratch<Visible, Hidden> visible;
  LayerScratch<Hidden, Visible> hidden;
  alignas(16) Message spoiled;  // tagged with the last update whose batch was not finite
};
static_assert(sizeof(Scratch) == SCRATCH_BYTES, "updates.py must agree");

DEVICE void gather(Scratch& scratch, const Batches& batches, int update) {
  batches.gather(update, [&](Patch patch, const Four& values) { scratch.batches[update % 2].store(patch, values); });
}

// Whatever is NaN, infinite or too large for fp16 in a row makes its sums so, and is noticed here.
DEVICE void infer_batch(Scratch& scratch, int update, int rows) {
  const auto prepare = [](Patch) { return Nothing{}; };
  const auto supply = Up::copied_from(scratch.batches[update % 2]);
  Up::multiply(rows, supply, prepare, [&](Patch patch, const Four& sums, Nothing) {
    Four probabilities;
    bool finite = true;
    repeat<4>([&](int place) {
      const float logit = sums.at[place] + Up::bias(patch, place);
      probabilities.at[place] = Up::is_inside(patch, place, rows) ? probability(LOGIT_TO_LOG_ODDS * logit) : 0;
      finite &= isfinite(sums.at[place]) && !isnan(logit);
    });
    scratch.batch_probabilities.store(patch, probabilities);
    if (!finite) scratch.spoiled.send(0, update + 1);
  });
}

struct Chains {
  int count;
  unsigned first_pair;  // Philox counts the chains in pairs
  Stream stream;
  unsigned tag = 1;  // of the layer that was sent last

  static DEVICE int offset(Patch patch, int place) { return patch.row(place) * HIDDEN + patch.column(place); }

  DEVICE void send_stored(Mailbox<Hidden>& mailbox, const UInt8::Stored* stored) const {
    Up::for_each_patch(count, [&](Patch patch) {
      Four states;
      repeat<4>([&](int place) {
        states.at[place] = Up::is_inside(patch, place, count) && stored[offset(patch, place)];
      });
      mailbox.send(patch, states, tag);
    });
  }

  DEVICE void store(Patch patch, const Four& states, UInt8::Stored* stored) const {
    repeat<4>([&](int place) {
      if (Up::is_inside(patch, place, count)) stored[offset(patch, place)] = states.at[place];
    });
  }

  // Half a sweep. Calls visit(patch, states, probabilities).
  template <class Pass, class Layer, class Source, class Visit>
  DEVICE void draw(Mailbox<Layer>& mailbox, const Mailbox<Source>& source, Visit visit) {
    const auto supply = [&](int chunk) { source.receive_into(Pass::inputs(), chunk, tag); };
    const auto prepare = [&](Patch patch) {
      const Stream keyed = {{opaque(stream.key[0]), opaque(stream.key[1])}, stream.draw};
      Four uniforms;
      draw_uniforms(keyed, first_pair + 8 * patch.row_tile + lane_index() / 4, patch.column(0) / 2, uniforms.at);
      // Pinned here, where the states are still on their way.
      repeat<4>([&](int place) { uniforms.at[place] = bits_to_float(opaque(float_to_bits(uniforms.at[place]))); });
      return uniforms;
    };
    Pass::multiply(count, supply, prepare, [&](Patch patch, const Four& sums, const Four& uniforms) {
      Four states, probabilities;
      repeat<4>([&](int place) {
        const float log_odds = LOGIT_TO_LOG_ODDS * (sums.at[place] + Pass::bias(patch, place));
        const bool inside = Pass::is_inside(patch, place, count);
        states.at[place] = inside && is_on(uniforms.at[place], log_odds);
        probabilities.at[place] = inside ? probability(log_odds) : 0;
      });
      mailbox.send(patch, states, tag + 1);
      visit(patch, states, probabilities);
    });
    stream = stream.after(1);
    ++tag;
  }
};

struct UpdateRule {
  float l1, l2;
  bool centered;
};

// A lane's part of the model. The biases belong to the passes, which are told how they change.
struct Model {
  Part weight, weight_average;
  Margins averages;
  VisibleMargin data_mean;

  DEVICE void average(Part& products, const Margins& sums, int chains, float beta) {
    const float share = beta / chains;
    const auto blend = [&](float& average, float total) { average = (1 - beta) * average + share * total; };
    for_each_weight([&](int row, int column) { blend(weight_average(row, column), products(row, column)); });
    repeat<PART_ROWS>([&](int row) { blend(averages.visible.at[row], sums.visible.at[row]); });
    repeat<PART_COLUMNS>([&](int column) { blend(averages.hidden.at[column], sums.hidden.at[column]); });
  }

  DEVICE void move(Scratch& scratch, Part& products, const Margins& sums, int rows, float rate, UpdateRule rule) {
    const float per_row = 1.0f / rows;
    Margins moves, means;  // the biases' moves before centring, and the means to centre about
    repeat<PART_ROWS>([&](int row) {
      moves.visible.at[row] = rate * (per_row * sums.visible.at[row] - averages.visible.at[row]);
      means.visible.at[row] = rule.centered ? data_mean.at[row] : 0;
    });
    repeat<PART_COLUMNS>([&](int column) {
      moves.hidden.at[column] = rate * (per_row * sums.hidden.at[column] - averages.hidden.at[column]);
      means.hidden.at[column] = rule.centered ? per_row * sums.hidden.at[column] : 0;
    });

    Margins recentring = {};
    for_each_weight([&](int row, int column) {
      float& value = weight(row, column);
      const float gradient = per_row * products(row, column) - weight_average(row, column) - rule.l2 * value;
      const float centring =
          means.visible.at[row] * moves.hidden.at[column] + moves.visible.at[row] * means.hidden.at[column];
      float change = rate * gradient - centring;
      if (rule.l1 > 0) {
        const float moved = value + change;
        change = copysignf(fmaxf(fabsf(moved) - rate * rule.l1, 0), moved) - value;
      }
      value += change;
      recentring.visible.at[row] -= change * means.hidden.at[column];
      recentring.hidden.at[column] -= change * means.visible.at[row];
    });

    weight.publish_to(scratch.weight);
    recentring.visible.publish_term(scratch.visible.bias, moves.visible);
    recentring.hidden.publish_term(scratch.hidden.bias, moves.hidden);
  }
};

DEVICE void absorb_changes(const Scratch& scratch) {
  Down::absorb(Down::biases(), scratch.visible.bias);
  Up::absorb(Up::biases(), scratch.hidden.bias);
}

KERNEL updates(const DATA::Stored* data, i64 data_rows, const i64* order, const float* rates, const float* betas,
               i64 update_count, float* weight, float* visible_bias, float* hidden_bias, float* weight_average,
               float* visible_average, float* hidden_average, const float* data_mean, UInt8::Stored* stored_chains,
               u64* rng, i64 chain_count, i64 first_chain, i64 sweeps, float l1, float l2, i64 centered,
               i64 sampled_hidden, bool* applied, i64 shorter_rows, i64 longer_batches, Scratch* cleared) {
  Scratch& scratch = *cleared;
  const Batches batches = {data, data_rows, order, int(update_count), int(shorter_rows), int(longer_batches)};
  const UpdateRule rule = {l1, l2, centered != 0};
  Chains chains = {int(chain_count), unsigned(first_chain / 2), Stream::at(rng)};
  Barrier<BLOCKS> grid = {scratch.grid};

  Model model = {};
  if (has_shard()) {
    model.weight = Part::load(weight);
    model.weight_average = Part::load(weight_average);
    model.averages = {VisibleMargin::load(visible_average), HiddenMargin::load(hidden_average)};
    model.data_mean = VisibleMargin::load(data_mean);
    model.weight.publish_to(scratch.weight);
  }
  Up::load(Up::biases(), hidden_bias);
  Down::load(Down::biases(), visible_bias);
  chains.send_stored(scratch.hidden.mailbox, stored_chains);
  gather(scratch, batches, 0);
  grid.arrive();
  grid.wait();

  bool moved = false;
#pragma unroll 1
  for (int update = 0; update < batches.steps; ++update) {
    const int rows = batches.rows(update);
    Down::fetch_weights(scratch.weight, chains.count);
    Up::fetch_weights(scratch.weight, larger(rows, chains.count));
    if (moved) absorb_changes(scratch);

#pragma unroll 1
    for (int sweep = 0; sweep < int(sweeps); ++sweep) {
      const bool last = sweep == int(sweeps) - 1;
      const auto keep_visible = [&](Patch patch, const Four& states, const Four&) {
        if (last) scratch.visible.chains.store(patch, states);
      };
      const auto keep_hidden = [&](Patch patch, const Four& states, Four probabilities) {
        if (!last) return;
        if (sampled_hidden) probabilities = states;
        scratch.hidden.chains.store(patch, probabilities);
        if (update == batches.steps - 1) chains.store(patch, states, stored_chains);
      };
      chains.draw<Down>(scratch.visible.mailbox, scratch.hidden.mailbox, keep_visible);
      if (sweep == 0) infer_batch(scratch, update, rows);  // while the visible states are on their way
      chains.draw<Up>(scratch.hidden.mailbox, scratch.visible.mailbox, keep_hidden);
    }
    grid.arrive();
    const float rate = rates[update], beta = betas[update];
    gather(scratch, batches, update + 1);
    grid.wait();

    moved = !scratch.spoiled.has(update + 1);
    if (has_shard()) {
      Part products = {};
      Margins sums = products.add_statistics(scratch.visible.chains, scratch.hidden.chains, chains.count);
      if (moved) {
        model.average(products, sums, chains.count, beta);
        products = {};
        sums = products.add_statistics(scratch.batches[update % 2], scratch.batch_probabilities, rows);
        model.move(scratch, products, sums, rows, rate, rule);
      }
    }
    grid.arrive();
    if (block_index() == 0 && thread_index() == THREADS - 1) applied[update] = moved;
    grid.wait();
  }

  if (moved) absorb_changes(scratch);
  sync_block();
  Up::store(Up::biases(), hidden_bias);
  Down::store(Down::biases(), visible_bias);
  if (block_index() == 0 && thread_index() == 0) rng[1] = chains.stream.draw;
  if (!has_shard()) return;
  model.weight.store(weight);
  model.weight_average.store(weight_average);
  model.averages.visible.store(visible_average);
  model.averages.hidden.store(hidden_average);
}
