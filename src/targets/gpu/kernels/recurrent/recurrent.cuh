// A persistent kernel for op::Recurrent. A team of blocks takes one direction and a few rows of the batch
// through every step. Each block owns some hidden units, and keeps the weights of all their gates in
// registers. In a step it
//
//   1. receives the team's whole hidden state into shared memory;
//   2. multiplies it by its weights, which leaves partial sums in shared memory;
//   3. adds those in a fixed order and applies the gates, a thread to each unit and row;
//   4. publishes its units' new state to the team.
//
// A Product does the second part, and an Exchange the first and the last. Config has
//
//   T, Result, Held   the types of the operands, of the results, and of the state that is multiplied;
//   cell, gates, hidden, directions, is_reversed, has_lengths;
//   blocks, units, rows   of a team, of a block, and of the batch that a team takes at once;
//   threads; pitch, the elements from one row of the state to the next;
//   parts, sums_pitch     the sums are float [parts][rows][sums_pitch], by gate and then by unit.
#pragma once

#include "kernels/functions.cuh"

namespace recurrent {

enum class Cell { lstm, gru, tanh, relu };

/// Three axes, of which the first is the step or the direction.
template <class T>
struct Strided {
  T* data;
  i64 strides[3];

  INGOT_DEVICE T* at(i64 i, i64 j, i64 k) const {
    return data + i * strides[0] + j * strides[1] + k * strides[2];
  }
};

template <class Config>
struct Operands {
  using T = typename Config::T;
  using Result = typename Config::Result;

  i64 steps;
  i64 batch;
  /// These give the start of a row: by step, row of the batch and direction, and by direction and gate row.
  Strided<const T> x;
  Strided<const T> weights;
  /// By direction, row of the batch and unit. `other` is an LSTM's cell state, or a GRU's bias.
  Strided<const T> hidden;
  Strided<const T> other;
  Strided<const i64> lengths;
  Strided<Result> y;
  Strided<Result> last_hidden;
  Strided<Result> last_cell;
};

/// What a team works on, and a block's part in that.
struct Job {
  i64 number;
  int direction;
  i64 first_row;
  /// How many of the team's rows are in the batch.
  int rows;
  int first_unit;
};

/// The 16 bytes of a gate's weights for `unit` from column `k` on, with zeros past the matrix.
template <class Config, int count>
INGOT_DEVICE Vector<typename Config::T, count> load_weights(const Operands<Config>& in, const Job& job,
                                                            int gate, int unit, int k) {
  constexpr int width = smaller(Config::weight_width, count);
  const bool exists = gate < Config::gates && job.first_unit + unit < Config::hidden;
  const auto* row = in.weights.at(job.direction, gate * Config::hidden + job.first_unit + unit, 0);
  Vector<typename Config::T, count> weights{};
  INGOT_UNROLL
  for (int i = 0; i < count; i += width) {
    if (!exists || k + i >= Config::hidden) continue;
    const auto piece = load_vector<width>(row + k + i);
    INGOT_UNROLL
    for (int j = 0; j < width; ++j) weights.set(i + j, piece[j]);
  }
  return weights;
}

/// For a team of one block.
template <class Config>
class BlockExchange {
 public:
  using Held = typename Config::Held;
  static constexpr int shared_bytes = Config::rows * Config::pitch * sizeof(Held);

  /// Where the first state goes. All the exchange's shared memory is zero apart from that.
  INGOT_DEVICE Held* state() const { return reinterpret_cast<Held*>(shared_memory()); }
  INGOT_DEVICE void begin(const Job&) { sync_block(); }
  /// Every thread of a wave that has any cell calls it, with the state that `step` will read.
  INGOT_DEVICE void publish(i64 /*step*/, int row, int unit, float value, bool is_cell) const {
    if (is_cell) state()[row * Config::pitch + unit] = encode<Held>(value);
  }
  INGOT_DEVICE const Held* receive(i64 /*step*/) const {
    sync_block();
    return state();
  }
  INGOT_DEVICE void end() const { sync_block(); }
};

/// One unit of one row.
template <class Config>
struct State {
  float hidden;
  /// An LSTM's cell state, or a GRU's bias.
  float other;

  static constexpr bool is_narrow = sizeof(typename Config::T) == 2;
  static INGOT_DEVICE float sigmoid(float x) { return is_narrow ? fn::quick_sigmoid(x) : fn::sigmoid(x); }
  static INGOT_DEVICE float tanh(float x) { return is_narrow ? fn::quick_tanh(x) : ::tanhf(x); }

  INGOT_DEVICE State next(const float (&x)[Config::gates], const float (&sums)[Config::gates]) const {
    const auto opening = [&](int gate) { return sigmoid(x[gate] + sums[gate]); };
    if constexpr (Config::cell == Cell::lstm) {
      const float cell = opening(2) * other + opening(0) * tanh(x[3] + sums[3]);
      return {opening(1) * tanh(cell), cell};
    } else if constexpr (Config::cell == Cell::gru) {
      const float update = opening(0);
      return {(1.0F - update) * tanh(x[2] + opening(1) * (sums[2] + other)) + update * hidden, other};
    } else if constexpr (Config::cell == Cell::tanh) {
      return {tanh(x[0] + sums[0]), 0.0F};
    } else {
      return {max_with_nan(x[0] + sums[0], 0.0F), 0.0F};
    }
  }
};

template <class Config, class Product, class Exchange>
class Block {
  using T = typename Config::T;
  using Result = typename Config::Result;
  using Held = typename Config::Held;
  static constexpr int gates = Config::gates;
  /// A thread has the same unit of several rows.
  static constexpr int rows_at_once = smaller(Config::threads / Config::units, Config::rows);
  static constexpr int cells = (Config::rows + rows_at_once - 1) / rows_at_once;
  /// Inputs are loaded one step ahead, and brought as far as the cache this many.
  static constexpr int prefetched_steps = 4;

 public:
  INGOT_DEVICE Block(const Operands<Config>& in, const Job& job, Exchange& exchange)
      : in_(in), job_(job), exchange_(exchange), unit_(job.first_unit + thread_id() % Config::units) {}

  INGOT_DEVICE void run() {
    const Product product(in_, job_);
    load_first_state();
    const bool is_reversed = Config::is_reversed || job_.direction == 1;
    const int onward = is_reversed ? -1 : 1;
    i64 time = is_reversed ? in_.steps - 1 : 0;
    const T* x = in_.x.at(time, job_.first_row + row_of(0), job_.direction) + unit_;
    Result* y = in_.y.at(time, job_.first_row + row_of(0), job_.direction) + unit_;
    const i64 x_step = onward * in_.x.strides[0];
    load_inputs(x);
    exchange_.begin(job_);

    const bool wave_has_cells =
        thread_id() / wave_size * wave_size / Config::units < smaller(rows_at_once, job_.rows);
    const Held* state = exchange_.state();
    for (i64 step = 1;; ++step) {
      product.multiply(state, sums(), job_.rows);
      sync_block();
      if (wave_has_cells) {
        advance(time);
        INGOT_UNROLL
        for (int i = 0; i < cells; ++i) {
          if (step < in_.steps)
            exchange_.publish(step, row_of(i), unit_, exists(i) ? states_[i].hidden : 0.0F, is_cell(i));
        }
        store_outputs(y, time);
        x += x_step;
        y += onward * in_.y.strides[0];
        time += onward;
        if (step < in_.steps) load_inputs(x);
        if (step + prefetched_steps < in_.steps) prefetch_inputs(x + prefetched_steps * x_step);
      }
      if (step == in_.steps) break;
      state = exchange_.receive(step);
    }
    store_last_state();
    exchange_.end();
  }

 private:
  static INGOT_DEVICE float* sums() {
    return reinterpret_cast<float*>(shared_memory() + Exchange::shared_bytes);
  }
  static INGOT_DEVICE int row_of(int cell) { return thread_id() / Config::units + cell * rows_at_once; }
  INGOT_DEVICE bool is_cell(int cell) const { return row_of(0) < rows_at_once && row_of(cell) < job_.rows; }
  /// False for a cell that only pads the layer to the team's width.
  INGOT_DEVICE bool exists(int cell) const { return is_cell(cell) && unit_ < Config::hidden; }
  INGOT_DEVICE bool is_running(int cell, i64 time) const {
    return !Config::has_lengths || time < lengths_[cell];
  }

  INGOT_DEVICE void load_first_state() {
    for (int i = thread_id(); i < Exchange::shared_bytes / int{sizeof(Held)}; i += Config::threads) {
      const int row = i / Config::pitch;
      const int unit = i % Config::pitch;
      const bool is_given = row < job_.rows && unit < Config::hidden;
      exchange_.state()[i] =
          encode<Held>(is_given ? decode(*in_.hidden.at(job_.direction, job_.first_row + row, unit)) : 0.0F);
    }
    INGOT_UNROLL
    for (int i = 0; i < cells; ++i) {
      if (!exists(i)) continue;
      const i64 row = job_.first_row + row_of(i);
      states_[i].hidden = decode(*in_.hidden.at(job_.direction, row, unit_));
      if constexpr (gates > 1) states_[i].other = decode(*in_.other.at(job_.direction, row, unit_));
      if constexpr (Config::has_lengths) lengths_[i] = *in_.lengths.at(0, row, 0);
    }
  }

  INGOT_DEVICE void load_inputs(const T* x) {
    INGOT_UNROLL
    for (int i = 0; i < cells; ++i) {
      INGOT_UNROLL
      for (int gate = 0; gate < gates; ++gate) {
        if (exists(i)) inputs_[i][gate] = x[i * rows_at_once * in_.x.strides[1] + gate * Config::hidden];
      }
    }
  }

  /// Neighbouring units share their lines, so each asks for one gate's.
  INGOT_DEVICE void prefetch_inputs(const T* x) const {
    INGOT_UNROLL
    for (int i = 0; i < cells; ++i) {
      if (exists(i)) prefetch(x + i * rows_at_once * in_.x.strides[1] + unit_ % gates * Config::hidden);
    }
  }

  INGOT_DEVICE void advance(i64 time) {
    INGOT_UNROLL
    for (int i = 0; i < cells; ++i) {
      const float* partial =
          sums() + smaller(row_of(i), job_.rows - 1) * Config::sums_pitch + thread_id() % Config::units;
      float x[gates];
      float totals[gates];
      INGOT_UNROLL
      for (int gate = 0; gate < gates; ++gate) {
        x[gate] = decode(inputs_[i][gate]);
        totals[gate] = partial[gate * Config::units];
        INGOT_UNROLL
        for (int part = 1; part < Config::parts; ++part)
          totals[gate] += partial[part * Config::rows * Config::sums_pitch + gate * Config::units];
      }
      const State<Config> next = states_[i].next(x, totals);
      if (is_running(i, time)) states_[i] = next;
    }
  }

  INGOT_DEVICE void store_outputs(Result* y, i64 time) const {
    INGOT_UNROLL
    for (int i = 0; i < cells; ++i) {
      if (exists(i))
        y[i * rows_at_once * in_.y.strides[1]] =
            encode<Result>(is_running(i, time) ? states_[i].hidden : 0.0F);
    }
  }

  INGOT_DEVICE void store_last_state() const {
    INGOT_UNROLL
    for (int i = 0; i < cells; ++i) {
      if (!exists(i)) continue;
      const i64 row = job_.first_row + row_of(i);
      *in_.last_hidden.at(job_.direction, row, unit_) = encode<Result>(states_[i].hidden);
      if constexpr (Config::cell == Cell::lstm)
        *in_.last_cell.at(job_.direction, row, unit_) = encode<Result>(states_[i].other);
    }
  }

  const Operands<Config>& in_;
  const Job& job_;
  Exchange& exchange_;
  const int unit_;
  State<Config> states_[cells] = {};
  T inputs_[cells][gates] = {};
  i64 lengths_[cells] = {};
};

/// The teams take the jobs in turn. One whose exchange lives in a cluster must have no more than one.
template <class Config, class Product, class Exchange>
INGOT_DEVICE void run(const Operands<Config>& in, Exchange exchange) {
  pdl_wait();
  const i64 jobs = (in.batch + Config::rows - 1) / Config::rows * Config::directions;
  for (i64 number = block_id() / Config::blocks; number < jobs; number += block_count() / Config::blocks) {
    const i64 first_row = number / Config::directions * Config::rows;
    const Job job = {number, static_cast<int>(number % Config::directions), first_row,
                     static_cast<int>(smaller<i64>(in.batch - first_row, Config::rows)),
                     block_id() % Config::blocks * Config::units};
    Block<Config, Product, Exchange>(in, job, exchange).run();
  }
}

}  // namespace recurrent
