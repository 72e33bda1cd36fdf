// A recurrent layer, through all its steps. A tile is some sequences of one direction by one panel's width of
// hidden units. It multiplies the state by a panel for each gate, and applies the gates while those sums are
// in the first-level cache. States stay in float32.
//
// Threads take whole sequences where that shares the work well, and then never wait for each other. Otherwise
// they share each step, and each returns to the same tiles, whose weights are in its own cache.
#include "targets/cpu/matrix/recurrent.h"

#include <omp.h>

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "base/check.h"
#include "base/interrupt.h"
#include "base/parallel.h"
#include "base/team.h"
#include "targets/cpu/blocks.h"
#include "targets/cpu/matrix/panels.h"
#include "targets/cpu/simd/routines.h"

namespace ingot::cpu {
namespace {

using Cell = op::Recurrent::Cell;

/// As in a GEMM, a slice of a panel stays in the first-level cache while the rows pass it.
constexpr std::int64_t most_k = 256;
constexpr std::int64_t most_rows = 72;
/// A step of fewer multiplications takes less time than the threads need to meet.
constexpr std::int64_t fewest_shared_multiplies = 1 << 16;
/// Reading a weight from the second-level cache takes as long as multiplying this many rows by it.
constexpr std::int64_t rows_per_read = 3;

CellRoutine routine_for(Cell cell, const Routines& routines) {
  switch (cell) {
    case Cell::lstm: return routines.lstm_cell;
    case Cell::gru: return routines.gru_cell;
    case Cell::tanh: return routines.tanh_cell;
    default: return routines.relu_cell;
  }
}

/// Weights [directions, gates * hidden, hidden] as a GEMM's B: [directions, gates, K, N].
View by_gates(const View& weights, int gates) {
  const Dim& hidden = weights.shape[2];
  View view = weights;
  view.shape = {weights.shape[0], gates, hidden, hidden};
  view.strides = {weights.strides[0], weights.strides[1] * hidden, weights.strides[2], weights.strides[1]};
  return view;
}

/// A view [steps, batch, directions, width], for one run.
class Sequences {
 public:
  Sequences(const Frame& frame, const View& view)
      : first_{view.dtype, frame.data(view), frame(view.strides[1]), 1},
        step_stride_(frame(view.strides[0])),
        direction_stride_(frame(view.strides[2])) {}

  /// [batch, width]
  Matrix at(std::int64_t time, std::int64_t direction) const {
    return first_.from(0, time * step_stride_ + direction * direction_stride_);
  }

 private:
  Matrix first_;
  std::int64_t step_stride_;
  std::int64_t direction_stride_;
};

/// What is known of a layer before it runs.
struct Layer {
  op::Recurrent op;
  std::vector<View> in;
  std::vector<View> out;
  Arithmetic arithmetic;
  CellRoutine cell;
  View weights;
  /// Null unless the weights are constants.
  std::unique_ptr<Panels> panels;
};

/// One run of a layer.
class Run {
 public:
  Run(const Layer& layer, const Frame& frame)
      : layer_(layer),
        frame_(frame),
        x_(frame, layer.in[0]),
        y_(frame, layer.out[0]),
        steps_(frame(layer.out[0].shape[0])),
        batch_(frame(layer.out[0].shape[1])),
        directions_(frame(layer.out[0].shape[2])),
        hidden_(frame(layer.out[0].shape[3])),
        gates_(layer.op.gates()),
        width_(layer.arithmetic.panel_width),
        panel_count_(divide_up(hidden_, width_)),
        // The extra line keeps the rows out of each other's cache sets.
        stride_(panel_count_ * width_ + 16),
        states_(Tensor::zeros(DType::f32, {3, directions_, batch_, stride_})),
        lengths_(batch_, steps_) {
    if (!layer.panels) pack_weights();
    for (std::int64_t direction = 0; direction < directions_; ++direction) {
      copy_matrix(matrix_at(frame, layer.in[2], direction), hidden(0, direction), batch_, hidden_);
      if (gates_ > 1) copy_matrix(given_other(direction), other(direction), batch_, hidden_);
    }
    if (layer.op.has_lengths) {
      const View& lengths = layer.in.back();
      copy_matrix({DType::i64, frame.data(lengths), 0, frame(lengths.strides[0])},
                  {DType::i64, lengths_.data()}, 1, batch_);
    }
  }

  void run() const {
    const std::int64_t threads = has_team() ? omp_get_max_threads() : 1;
    const std::int64_t per_step = directions_ * std::max(batch_, rows_per_read) * gates_ * hidden_ * hidden_;
    const std::int64_t parts = divide_up(threads, directions_);
    const bool has_enough_sequences =
        batch_ >= parts * layer_.arithmetic.panel_rows || (parts == 1 && directions_ == threads);
    if (threads == 1 || has_enough_sequences || panel_count_ == 1 || per_step < fewest_shared_multiplies) {
      run_apart(rows_in_each(parts), per_step * steps_ >= 8 * fewest_shared_multiplies);
    } else {
      run_together(rows_in_each(1));
    }
    for (std::int64_t direction = 0; direction < directions_; ++direction) {
      copy_matrix(hidden(steps_, direction), matrix_at(frame_, layer_.out[1], direction), batch_, hidden_);
      if (layer_.op.cell == Cell::lstm)
        copy_matrix(other(direction), matrix_at(frame_, layer_.out[2], direction), batch_, hidden_);
    }
  }

 private:
  /// Some sequences of one direction.
  struct Group {
    std::int64_t direction;
    std::int64_t row;
    std::int64_t rows;
  };

  /// For a batch that is cut into a multiple of `parts`.
  std::int64_t rows_in_each(std::int64_t parts) const {
    return divide_up(batch_, round_up(divide_up(batch_, most_rows), parts));
  }

  Group group_at(std::int64_t number, std::int64_t rows) const {
    const std::int64_t row = number / directions_ * rows;
    return {number % directions_, row, std::min(rows, batch_ - row)};
  }

  /// Every other step takes the panels backwards, and so starts with those that the cache still holds.
  static std::int64_t in_turn(std::int64_t step, std::int64_t number, std::int64_t count) {
    return step % 2 == 0 ? number : count - 1 - number;
  }

  void run_apart(std::int64_t rows, bool is_worth_sharing) const {
    const std::int64_t groups = directions_ * divide_up(batch_, rows);
    parallel_for(groups, is_worth_sharing ? 1 : groups, [&](std::int64_t begin, std::int64_t end) {
      for (std::int64_t number = begin; number < end; ++number) {
        for (std::int64_t step = 0; step < steps_; ++step) {
          poll_interrupt();
          for (std::int64_t i = 0; i < panel_count_; ++i)
            compute_tile(step, group_at(number, rows), in_turn(step, i, panel_count_));
        }
      }
    });
  }

  void run_together(std::int64_t rows) const {
    struct alignas(64) Share {
      /// How many of its tiles have been claimed in this step.
      std::atomic<std::int64_t> claimed;
    };
    const std::int64_t groups = directions_ * divide_up(batch_, rows);
    const std::int64_t tiles = groups * panel_count_;
    const std::int64_t count = std::min<std::int64_t>(omp_get_max_threads(), tiles);
    std::vector<Share> shares(count);
    run_with_team(steps_, [&](std::size_t number) {
      poll_interrupt();
      const auto step = static_cast<std::int64_t>(number);
      for (Share& share : shares) share.claimed.store(0, std::memory_order_relaxed);
      // A thread starts with its own share, and then helps with those of any that are late.
      parallel_for(count, 1, [&](std::int64_t, std::int64_t) {
        for (std::int64_t turn = 0; turn < count; ++turn) {
          const std::int64_t owner = (omp_get_thread_num() + turn) % count;
          const std::int64_t first = tiles * owner / count;
          const std::int64_t size = tiles * (owner + 1) / count - first;
          std::atomic<std::int64_t>& claimed = shares[owner].claimed;
          for (std::int64_t i = 0; claimed < size && (i = claimed++) < size;) {
            const std::int64_t tile = first + in_turn(step, i, size);
            compute_tile(step, group_at(tile / panel_count_, rows), tile % panel_count_);
          }
        }
      });
    });
  }

  void compute_tile(std::int64_t step, const Group& group, std::int64_t panel) const {
    const std::int64_t column = panel * width_;
    const std::int64_t units = std::min(width_, hidden_ - column);
    const std::int64_t time = layer_.op.is_reversed || group.direction == 1 ? steps_ - 1 - step : step;
    Matrix x = x_.at(time, group.direction).from(group.row, column);
    const Matrix y = y_.at(time, group.direction).from(group.row, column);
    const Matrix now = hidden(step, group.direction).from(group.row, 0);
    const Matrix next = hidden(step + 1, group.direction).from(group.row, column);
    const Matrix others = other(group.direction).from(group.row, column);

    // The sums are [rows, gates, width].
    const std::int64_t row_size = gates_ * width_;
    auto* const sums = reinterpret_cast<float*>(
        working_memory(Purpose::accumulators, group.rows * row_size * std::int64_t{sizeof(float)}));
    CellCall call{
        .x_stride = hidden_, .sums_stride = width_, .units = round_up(units, layer_.arithmetic.lanes)};
    for (int gate = 0; gate < gates_; ++gate)
      multiply(now, group, gate, panel, call.units, sums + gate * width_);

    if (x.dtype != DType::f32 || units != call.units) {
      x = in_whole_vectors(x, group.rows, units, call.units);
      call.x_stride = call.units;
    }
    const auto has_ended = [&](std::int64_t row) { return time >= lengths_[group.row + row]; };
    for (std::int64_t row = 0; row < group.rows; ++row) {
      call.x = floats(x, row);
      call.sums = sums + row * row_size;
      call.hidden = floats(now, row) + column;
      call.next = floats(next, row);
      call.other = floats(others, row);
      if (has_ended(row)) {
        std::copy_n(call.hidden, units, call.next);
      } else {
        layer_.cell(call);
      }
    }
    copy_matrix(next, y, group.rows, units);
    const std::uint64_t zero = 0;
    for (std::int64_t row = 0; row < group.rows; ++row) {
      if (has_ended(row)) fill(y.dtype, y.from(row, 0).data, units, &zero);
    }
  }

  /// A copy of a tile's inputs in float32, as [rows, gates, padded], with zeros past the units.
  Matrix in_whole_vectors(const Matrix& x, std::int64_t rows, std::int64_t units, std::int64_t padded) const {
    const std::int64_t count = rows * gates_ * padded;
    const Matrix room{DType::f32, working_memory(Purpose::rows, count * std::int64_t{sizeof(float)}),
                      gates_ * padded};
    if (units != padded) std::fill_n(floats(room, 0), count, 0.0F);
    for (int gate = 0; gate < gates_; ++gate)
      copy_matrix(x.from(0, gate * hidden_), room.from(0, gate * padded), rows, units);
    return room;
  }

  /// Multiplies a group's state by `n` columns of one gate's panel.
  void multiply(const Matrix& state, const Group& group, int gate, std::int64_t panel, std::int64_t n,
                float* sums) const {
    const std::int64_t matrix = group.direction * gates_ + gate;
    const std::int64_t sums_stride = gates_ * width_;
    const Panels* panels = layer_.panels.get();
    // The whole batch decides, so that the threads never change the order of a sum.
    const bool multiplies_itself = panels != nullptr && panels->multiplies(batch_);
    void* const room = working_memory(Purpose::panel, most_k * width_ * std::int64_t{sizeof(float)});
    for (std::int64_t first = 0; first < hidden_; first += most_k) {
      const std::int64_t k = std::min(most_k, hidden_ - first);
      const float* a = floats(state, 0) + first;
      if (multiplies_itself) {
        panels->multiply(frame_, matrix, panel * width_,
                         {a, stride_, sums, sums_stride, group.rows, first, k});
        continue;
      }
      const void* b = panels != nullptr ? panels->read(frame_, matrix, panel * width_, first, k, room)
                                        : packed_panel(matrix, panel) + first * width_;
      layer_.arithmetic.multiply({.a = a,
                                  .a_stride = stride_,
                                  .b = b,
                                  .out = sums,
                                  .out_stride = sums_stride,
                                  .m = group.rows,
                                  .n = n,
                                  .k = k,
                                  .initial = first > 0 ? sums : nullptr,
                                  .initial_stride = sums_stride});
    }
  }

  void pack_weights() {
    packed_ = Tensor::empty(DType::f32, {directions_ * gates_, panel_count_, hidden_, width_});
    for (std::int64_t matrix = 0; matrix < directions_ * gates_; ++matrix) {
      const Matrix weights = matrix_at(frame_, layer_.weights, matrix);
      for (std::int64_t panel = 0; panel < panel_count_; ++panel) {
        pack_panel(layer_.arithmetic, weights.from(0, panel * width_), hidden_,
                   std::min(width_, hidden_ - panel * width_), packed_panel(matrix, panel));
      }
    }
  }

  float* packed_panel(std::int64_t matrix, std::int64_t panel) const {
    return packed_.data_as<float>() + (matrix * panel_count_ + panel) * hidden_ * width_;
  }

  /// An LSTM's first cell state, or a GRU's bias for each row.
  Matrix given_other(std::int64_t direction) const {
    const View& view = layer_.in[3];
    if (view.rank() == 3) return matrix_at(frame_, view, direction);
    Matrix bias = matrix_at(frame_, view, 0).from(direction, 0);
    bias.row_stride = 0;
    return bias;
  }

  Matrix state(std::int64_t number, std::int64_t direction) const {
    return Matrix{DType::f32, states_.data(), stride_}.from((number * directions_ + direction) * batch_, 0);
  }
  /// What a step starts from.
  Matrix hidden(std::int64_t step, std::int64_t direction) const { return state(step % 2, direction); }
  Matrix other(std::int64_t direction) const { return state(2, direction); }

  static float* floats(const Matrix& matrix, std::int64_t row) {
    return static_cast<float*>(matrix.data) + row * matrix.row_stride;
  }

  const Layer& layer_;
  const Frame& frame_;
  Sequences x_;
  Sequences y_;
  std::int64_t steps_;
  std::int64_t batch_;
  std::int64_t directions_;
  std::int64_t hidden_;
  int gates_;
  std::int64_t width_;
  std::int64_t panel_count_;
  std::int64_t stride_;
  Tensor states_;
  std::vector<std::int64_t> lengths_;
  /// Weights that are not constants.
  Tensor packed_;
};

class Recurrent final : public Kernel {
 public:
  explicit Recurrent(Layer layer) : layer_(std::move(layer)) {}

  std::string name() const override { return "recurrent"; }

  void run(const Frame& frame) const override {
    if (frame(product(layer_.in[2].shape)) > 0) Run(layer_, frame).run();
  }

 private:
  Layer layer_;
};

}  // namespace

std::unique_ptr<Kernel> make_recurrent(Workshop& shop, const Step& step) {
  const auto& op = std::get<op::Recurrent>(*step.op);
  Layer layer{.op = op,
              .in = step.inputs,
              .out = step.outputs,
              .arithmetic = {DType::f32, shop.routines},
              .cell = routine_for(op.cell, shop.routines),
              .weights = by_gates(step.inputs[1], op.gates())};
  if (shop.is_known(layer.weights)) layer.panels = make_panels(shop, layer.weights, layer.arithmetic);
  return std::make_unique<Recurrent>(std::move(layer));
}

}  // namespace ingot::cpu
