// Convolution as an implicit GEMM: M is output pixels, N a group's output channels, and K its taps times
// input channels. im2col writes one cache block at a time, and an unpadded 1x1 window over evenly spaced
// pixels needs none. Narrow groups are joined with block-diagonal weights to fill the vectors. A transposed
// convolution is a GEMM followed by col2im, as a gather so that threads share no output.
#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstring>

#include "base/check.h"
#include "base/parallel.h"
#include "targets/cpu/matrix/channelwise.h"
#include "targets/cpu/matrix/gemm.h"

namespace ingot::cpu {
namespace {

/// Writes a block of the GEMM's A, which has a row for each output pixel, and a column for each tap and
/// channel.
class Im2col {
 public:
  Im2col(const Window& window, std::int64_t channels)
      : window_(window),
        channels_(channels),
        joined_taps_(window.has_adjacent_taps(channels) ? window.last_axis().size : 1),
        whole_(window.as_matrix()) {}

  Matrix operator()(std::int64_t group, const Submatrix& block, const Matrix& room) const {
    if (whole_) return rows_of(whole_->from(0, group * channels_), block, room);
    for (std::int64_t done = 0; done < block.rows;) {
      const Window::Line line = window_.line(block.row + done, block.row + block.rows);
      write(line, group, block.column, block.column + block.columns, joined_taps_, room.from(done, 0));
      done += line.count;
    }
    return room;
  }

 private:
  /// Copies `taps` taps at a time for the pixels that reach all of them, which makes few channels cheap.
  void write(const Window::Line& line, std::int64_t group, std::int64_t begin, std::int64_t end,
             std::int64_t taps, const Matrix& out) const {
    if (line.count == 0) return;
    const std::int64_t run = taps * channels_;
    for (std::int64_t column = begin; column < end;) {
      const std::int64_t stop = std::min(end, (column / run + 1) * run);
      const Window::Reach reach = window_.reach(line, column / channels_);
      const Window::Reach last = taps > 1 ? window_.reach(line, (stop - 1) / channels_) : reach;
      const std::int64_t count =
          std::max<std::int64_t>(std::min(reach.count, last.first + last.count - reach.first), 0);
      const Matrix part = out.from(0, column - begin);
      if (count > 0) {
        copy_matrix(reach.input.from(0, group * channels_ + column % channels_), part.from(reach.first, 0),
                    count, stop - column);
      }
      for (const auto& [first, rest] : {std::pair{std::int64_t{0}, reach.first},
                                        {reach.first + count, line.count - reach.first - count}}) {
        if (taps > 1) {
          write({line.number, line.first + first, rest}, group, column, stop, 1, part.from(first, 0));
        } else {
          for (std::int64_t row = first; row < first + rest; ++row) {
            std::memset(part.from(row, 0).data, 0, (stop - column) * size_of(part.dtype));
          }
        }
      }
      column = stop;
    }
  }

  const Window& window_;
  std::int64_t channels_;
  std::int64_t joined_taps_;
  std::optional<Matrix> whole_;
};

/// The sizes of a convolution's groups.
struct Groups {
  explicit Groups(const Step& step)
      : count(std::get<op::Conv>(*step.op).groups),
        inputs(step.inputs[1].shape[1]),
        outputs(floor_div(step.inputs[1].shape[0], count)),
        taps(product(std::span(step.inputs[1].shape).subspan(2))) {}

  std::int64_t count;
  Dim inputs;
  Dim outputs;
  Dim taps;
};

/// How many neighbouring groups to treat as one, so that their outputs fill a panel.
std::int64_t groups_to_join(const Groups& groups, const Arithmetic& arithmetic) {
  std::int64_t joined = 1;
  while (groups.count % (2 * joined) == 0 &&
         2 * joined * groups.outputs.sample() <= std::max(arithmetic.lanes, 16))
    joined *= 2;
  return joined;
}

/// Weights [groups, taps * inputs, outputs] for groups that are `joined` times as large, with zeros between
/// the parts.
Tensor block_diagonal(const Tensor& weights, const Groups& groups, std::int64_t joined) {
  const std::int64_t taps = groups.taps.sample();
  const std::int64_t inputs = groups.inputs.sample();
  const std::int64_t outputs = groups.outputs.sample();
  const std::int64_t row = joined * outputs;
  const Extents shape{groups.count / joined, joined, taps, inputs, outputs};
  Tensor result = Tensor::zeros(weights.dtype(), {groups.count / joined, taps * joined * inputs, row});
  const Extents& from = weights.strides();
  copy(weights.strided(shape, {joined * from[0], from[0], inputs * from[1], from[1], from[2]}),
       result.strided(shape, {result.strides()[0], inputs * row + outputs, joined * inputs * row, row, 1}));
  return result;
}

/// The window in which each output reads its own pixel of x.
std::vector<WindowAxis> each_pixel_of(const View& x) {
  std::vector<WindowAxis> axes;
  for (int axis = 2; axis < x.rank(); ++axis) axes.push_back({.output = x.shape[axis]});
  return axes;
}

/// True only if every element of x, whose held type is float32, is finite. A sum shows that.
bool is_finite(const Frame& frame, const View& x, const Routines& routines) {
  constexpr std::int64_t elements_at_once = 4096;
  constexpr std::int64_t blocks_per_task = 64;
  const Window window(frame, x, each_pixel_of(x));
  const std::int64_t channels = frame(x.shape[1]);
  const Im2col pixels(window, channels);
  const std::int64_t height = divide_up(elements_at_once, channels);
  std::atomic<bool> is_spoilt = false;
  parallel_for(
      divide_up(window.pixels(), height), blocks_per_task, [&](std::int64_t begin, std::int64_t end) {
        const Matrix room{DType::f32, working_memory(Purpose::rows, height * channels * sizeof(float)),
                          channels};
        for (std::int64_t first = begin * height; first < end * height; first += height) {
          const std::int64_t rows = std::min(height, window.pixels() - first);
          const Matrix block = pixels(0, {first, rows, 0, channels}, room);
          if (block.row_stride != channels) copy_matrix(block, room, rows, channels);
          const void* adjacent = block.row_stride == channels ? block.data : room.data;
          if (!std::isfinite(
                  routines.reduce(Combine::sum, static_cast<const float*>(adjacent), rows * channels)))
            is_spoilt = true;
        }
      });
  return !is_spoilt;
}

class Conv final : public Kernel {
 public:
  enum class Weights : std::uint8_t { unpacked, packed, joined };

  Conv(Workshop& shop, const Step& step, Weights form)
      : routines_(shop.routines),
        x_(step.inputs[0]),
        axes_(std::get<op::Conv>(*step.op).window),
        groups_(step),
        arithmetic_(x_.dtype, step.inputs[1].dtype, shop.routines),
        epilogue_(step.fused, 1, shop.routines) {
    const View& w = step.inputs[1];
    const Dim k = groups_.taps * groups_.inputs;
    const View matrices{
        w.buffer, w.dtype, {groups_.count, k, groups_.outputs}, {groups_.outputs * k, 1, k}, w.offset};
    const bool may_join = form == Weights::joined && shop.is_known(w) && x_.dtype != DType::f64;
    const std::int64_t joined = may_join ? groups_to_join(groups_, arithmetic_) : 1;
    if (joined == 1) {
      weights_ = form == Weights::unpacked ? make_unpacked_panels(matrices, arithmetic_)
                                           : make_panels(shop, matrices, arithmetic_);
      return;
    }
    if (is_float(x_.dtype)) apart_ = make_spare_conv(shop, step);
    const Tensor weights = apart_ ? shop.schedule.constant(matrices) : shop.take(matrices).read();
    weights_ = make_panels(block_diagonal(weights, groups_, joined), arithmetic_);
    groups_.count /= joined;
    groups_.inputs *= joined;
    groups_.outputs *= joined;
  }

  std::string name() const override { return "convolution"; }

  void run(const Frame& frame) const override {
    if (apart_ && !is_finite(frame, x_, routines_)) return apart_->run(frame);
    const Window window(frame, x_, axes_);
    const Im2col im2col(window, frame(groups_.inputs));
    Gemm{.arithmetic = arithmetic_,
         .a = std::cref(im2col),
         .b = *weights_,
         .epilogue = epilogue_,
         .batches = groups_.count,
         .m = window.pixels(),
         .k = window.taps() * frame(groups_.inputs),
         .n = frame(groups_.outputs),
         .side_by_side = true}
        .run(frame);
  }

 private:
  const Routines& routines_;
  View x_;
  std::vector<WindowAxis> axes_;
  Groups groups_;
  Arithmetic arithmetic_;
  Epilogue epilogue_;
  std::unique_ptr<Panels> weights_;
  /// Stands in for joined groups where the zeros between them would meet a NaN or an infinity.
  std::unique_ptr<Kernel> apart_;
};

/// Multiplies each input pixel by every tap's weights, then sums the terms that land on each output pixel.
class TransposedConv final : public Kernel {
 public:
  TransposedConv(Workshop& shop, Step& step)
      : routines_(shop.routines),
        x_(step.inputs[0]),
        conv_(std::get<op::Conv>(*step.op)),
        groups_(step),
        arithmetic_(x_.dtype, step.inputs[1].dtype, shop.routines),
        terms_(add_terms(shop, step)),
        store_terms_(
            {terms_.shape, 0, {{.kind = Instruction::Kind::result, .dtype = terms_.dtype}}, {{0, terms_}}}, 1,
            shop.routines),
        epilogue_(step.fused, 1, shop.routines) {
    const View& w = step.inputs[1];
    const Dim filter = groups_.taps * groups_.inputs;
    weights_ = make_panels(shop,
                           {w.buffer,
                            w.dtype,
                            {groups_.taps, groups_.count, groups_.inputs, groups_.outputs},
                            {groups_.inputs, groups_.outputs * filter, 1, filter},
                            w.offset},
                           arithmetic_);
  }

  std::string name() const override { return "transposed convolution"; }

  void run(const Frame& frame) const override {
    const Window pixels(frame, x_, each_pixel_of(x_));
    const Im2col im2col(pixels, frame(groups_.inputs));
    Gemm{.arithmetic = arithmetic_,
         .a = [&](std::int64_t batch, const Submatrix& block,
                  const Matrix& room) { return im2col(batch % groups_.count, block, room); },
         .b = *weights_,
         .epilogue = store_terms_,
         .batches = frame(groups_.taps) * groups_.count,
         .m = pixels.pixels(),
         .k = frame(groups_.inputs),
         .n = frame(groups_.outputs),
         .side_by_side = true}
        .run(frame);
    const Window window(frame, terms_, conv_.window, /*transposed=*/true);
    const std::int64_t channels = groups_.count * frame(groups_.outputs);
    WindowFold{routines_, window, epilogue_, conv_.result, channels, Combine::sum, nullptr, channels}.run(
        frame);
  }

 private:
  View add_terms(Workshop& shop, Step& step) const {
    TensorType type{arithmetic_.accumulator, x_.shape};
    type.shape[1] = groups_.taps * step.inputs[1].shape[0];
    return dense_view(shop.add_temporary(step, type).buffer, type, channels_last_order(type.rank()));
  }

  const Routines& routines_;
  View x_;
  op::Conv conv_;
  Groups groups_;
  Arithmetic arithmetic_;
  /// [batch, taps * output channels, input spatial...].
  View terms_;
  Epilogue store_terms_;
  Epilogue epilogue_;
  std::unique_ptr<Panels> weights_;
};

}  // namespace

std::unique_ptr<Kernel> make_conv(Workshop& shop, Step& step, bool join_groups) {
  const Groups groups(step);
  if ((groups.count > 1 && groups.inputs == 1 && groups.outputs == 1) || mixes_within_vectors(shop, step))
    return make_channelwise(shop, step);
  if (std::get<op::Conv>(*step.op).transposed) return std::make_unique<TransposedConv>(shop, step);
  return std::make_unique<Conv>(shop, step, join_groups ? Conv::Weights::joined : Conv::Weights::packed);
}

std::unique_ptr<Kernel> make_spare_conv(Workshop& shop, const Step& step) {
  return std::make_unique<Conv>(shop, step, Conv::Weights::unpacked);
}

}  // namespace ingot::cpu
