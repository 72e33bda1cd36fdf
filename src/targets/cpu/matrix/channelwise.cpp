// Pools, depthwise convolutions and those of narrow groups. They have too little K for a GEMM, so they run
// directly, vectorised over the channels of NHWC. A line of output pixels is cut into runs that the same taps
// reach, which keeps tests for padding out of the inner loop.
#include "targets/cpu/matrix/channelwise.h"

#include <algorithm>
#include <cstring>

#include "base/check.h"
#include "base/parallel.h"
#include "targets/cpu/loops/maps.h"
#include "targets/cpu/matrix/gemm.h"

namespace ingot::cpu {
namespace {

/// From float32 weights [outputs, taps, group].
Tensor mixing_weights(const Tensor& weights) {
  const Tensor dense = weights.dense();
  const std::int64_t channels = dense.shape()[0];
  const std::int64_t taps = dense.shape()[1];
  const std::int64_t group = dense.shape()[2];
  Tensor mixed = Tensor::empty(DType::f32, {taps, group, channels});
  for (std::int64_t row = 0; row < taps * group; ++row) {
    for (std::int64_t i = 0; i < channels; ++i) {
      const std::int64_t output = i ^ (row % group);
      std::memcpy(mixed.data_as<float>() + row * channels + i,
                  advance(dense.data(), DType::f32, (output * taps + row / group) * group + i % group),
                  sizeof(float));
    }
  }
  return mixed;
}

/// A pool, or a convolution in which each channel, or each few, is a group.
class Channelwise final : public Kernel {
 public:
  Channelwise(Workshop& shop, Step& step)
      : routines_(shop.routines),
        x_(step.inputs[0]),
        dtype_(x_.dtype),
        epilogue_(step.fused, 1, shop.routines) {
    if (const auto* pool = std::get_if<op::Pool>(&*step.op)) {
      axes_ = pool->window;
      combine_ = pool->combine;
      return;
    }
    const auto& conv = std::get<op::Conv>(*step.op);
    axes_ = conv.window;
    transposed_ = conv.transposed;
    dtype_ = conv.result;
    const View& w = step.inputs[1];
    const Dim taps = product(std::span(w.shape).subspan(2));
    if (const Dim& group = w.shape[1]; group != 1) {
      mixing_ = resident(mixing_weights(
          shop.take({w.buffer, w.dtype, {w.shape[0], taps, group}, {taps * group, group, 1}, w.offset})
              .read()));
      return;
    }
    weights_ = View{w.buffer, w.dtype, {taps, w.shape[0]}, {1, taps}, w.offset};
    held_weights_ = shop.add_temporary(step, {held_type(dtype_), weights_->shape});
  }

  std::string name() const override {
    return mixing_.defined() ? "convolution in narrow groups" : weights_ ? "depthwise convolution" : "pool";
  }

  void run(const Frame& frame) const override {
    const Window window(frame, x_, axes_, transposed_);
    WindowFold fold{routines_, window, epilogue_, dtype_, frame(x_.shape[1]), combine_};
    if (mixing_.defined()) {
      fold.weights = mixing_.data();
      fold.group = mixing_.shape()[1];
    } else if (weights_) {
      fold.weights = frame.data(held_weights_);
      copy_matrix(matrix_at(frame, *weights_, 0), matrix_at(frame, held_weights_, 0), window.taps(),
                  fold.channels);
    }
    fold.run(frame);
  }

 private:
  const Routines& routines_;
  View x_;
  DType dtype_;
  Epilogue epilogue_;
  std::vector<WindowAxis> axes_;
  Combine combine_ = Combine::sum;
  bool transposed_ = false;
  std::optional<View> weights_;
  View held_weights_;
  Tensor mixing_;
};

/// One thread's part in a fold.
class Folder {
 public:
  Folder(const WindowFold& fold, const Placement& placement)
      : fold_(fold),
        held_(held_type(fold.dtype)),
        width_(std::min(fold.channels, widest_tile)),
        runner_(fold.epilogue, placement, width_),
        sums_{held_, working_memory(Purpose::accumulators, largest_tile * size_of(held_)), width_},
        room_{held_, working_memory(Purpose::rows, largest_tile * size_of(held_)), width_},
        add_tap_(fold.weights != nullptr ? find_multiply_add(fold.routines, held_)
                                         : find_map(fold.routines, function_of(fold.combine), held_)),
        fold_taps_(fold.weights != nullptr ? fold.routines.weigh_taps(fold.group)
                                           : fold.routines.pool_taps(fold.combine)) {
    fill_with_identity(fold.combine, fold.dtype, &identity_, 1);
  }

  void run(std::int64_t begin, std::int64_t end) {
    for (std::int64_t pixel = begin; pixel < end;) {
      const Window::Line line = fold_.window.line(pixel, std::min(end, pixel + largest_tile / width_));
      reaches_.clear();
      for (std::int64_t tap = 0; tap < fold_.window.taps(); ++tap) {
        if (const Window::Reach reach = fold_.window.reach(line, tap); reach.count > 0)
          reaches_.emplace_back(tap, reach);
      }
      for (std::int64_t channel = 0; channel < fold_.channels; channel += width_) {
        const std::int64_t count = std::min(width_, fold_.channels - channel);
        if (fits_registers(count)) {
          fold_in_registers(line.count, channel, count);
        } else if (takes_largest_bytes()) {
          take_largest_bytes(line.count, channel, count);
        } else {
          fold_tap_by_tap(line.count, channel, count);
        }
        runner_.run(sums_, pixel, line.count, channel, count);
      }
      pixel += line.count;
    }
  }

 private:
  static constexpr std::int64_t widest_tile = 128;
  static constexpr std::int64_t largest_tile = 4096;

  bool fits_registers(std::int64_t channels) const {
    if (fold_taps_ == nullptr || channels < fold_.routines.lanes || reaches_.empty()) return false;
    const Window::Reach& reach = reaches_.front().second;
    return reach.input.dtype == DType::f32 && reach.input.column_stride == 1 && reach.step == 1;
  }

  /// Takes each run of pixels that the same taps reach.
  void fold_in_registers(std::int64_t pixels, std::int64_t channel, std::int64_t count) {
    const std::int64_t stride = reaches_.front().second.input.row_stride;
    for (std::int64_t first = 0, end = 0; first < pixels; first = end) {
      end = pixels;
      taps_.clear();
      for (const auto& [tap, reach] : reaches_) {
        if (first >= reach.first + reach.count) continue;
        end = std::min(end, first < reach.first ? reach.first : reach.first + reach.count);
        if (first < reach.first) continue;
        const float* read = static_cast<float*>(reach.input.data) + (first - reach.first) * stride + channel +
                            tap * fold_.channels_per_tap;
        const auto* weights = static_cast<const float*>(fold_.weights);
        taps_.push_back(
            {read, weights != nullptr ? weights + tap * fold_.group * fold_.channels + channel : read});
      }
      fold_taps_({taps_.data(), std::ssize(taps_), stride, static_cast<float*>(sums_.data) + first * width_,
                  width_, end - first, count, fold_.channels});
    }
  }

  bool takes_largest_bytes() const {
    return fold_.combine == Combine::max && (fold_.dtype == DType::u8 || fold_.dtype == DType::i8) &&
           !reaches_.empty() && reaches_.front().second.input.column_stride == 1;
  }

  /// Widens only the winners. With their top bits flipped, signed bytes compare as unsigned ones.
  void take_largest_bytes(std::int64_t pixels, std::int64_t channel, std::int64_t count) const {
    const std::uint8_t flip = fold_.dtype == DType::i8 ? 0x80 : 0;
    auto* largest = static_cast<std::uint8_t*>(room_.data);
    std::fill_n(largest, pixels * width_, flip);
    for (const auto& [tap, reach] : reaches_) {
      for (std::int64_t pixel = 0; pixel < reach.count; ++pixel) {
        const auto* in =
            static_cast<const std::uint8_t*>(reach.input.data) + pixel * reach.input.row_stride + channel;
        std::uint8_t* out = largest + (reach.first + pixel) * width_;
#pragma omp simd
        for (std::int64_t i = 0; i < count; ++i) {
          const std::uint8_t term = in[i] ^ flip;
          const std::uint8_t best = out[i] ^ flip;
          out[i] = (term > best ? term : best) ^ flip;
        }
      }
    }
    convert(fold_.dtype, largest, held_, sums_.data, pixels * width_);
  }

  void fold_tap_by_tap(std::int64_t pixels, std::int64_t channel, std::int64_t count) const {
    INGOT_CHECK(fold_.group == 1 || reaches_.empty());
    fill(held_, sums_.data, pixels * width_, &identity_);
    for (const auto& [tap, reach] : reaches_) {
      const Matrix terms =
          rows_of(reach.input, {0, reach.count, channel + tap * fold_.channels_per_tap, count}, room_);
      const Block reached{sums_.from(reach.first, 0).data, reach.step * width_};
      const Block factors{
          fold_.weights != nullptr ? advance(fold_.weights, held_, tap * fold_.channels + channel) : nullptr};
      add_tap_({{reached, {terms.data, terms.row_stride}, factors}, reached, reach.count, count});
    }
  }

  const WindowFold& fold_;
  DType held_;
  std::int64_t width_;
  Epilogue::Runner runner_;
  Matrix sums_;
  Matrix room_;
  Map add_tap_;
  WindowRoutine fold_taps_;
  std::uint64_t identity_ = 0;
  /// The present line's, by tap.
  std::vector<std::pair<std::int64_t, Window::Reach>> reaches_;
  std::vector<Tap> taps_;
};

}  // namespace

void WindowFold::run(const Frame& frame) const {
  const Placement placement = epilogue.place(frame);
  constexpr std::int64_t terms_per_task = 1 << 16;
  parallel_for(window.pixels(), divide_up(terms_per_task, channels * window.taps()),
               [&](std::int64_t begin, std::int64_t end) { Folder(*this, placement).run(begin, end); });
}

bool mixes_within_vectors(const Workshop& shop, const Step& step) {
  const auto& conv = std::get<op::Conv>(*step.op);
  const View& x = step.inputs[0];
  const View& w = step.inputs[1];
  if (conv.transposed || x.dtype != DType::f32 || conv.result != DType::f32 || !shop.is_known(w))
    return false;
  const std::int64_t group = w.shape[1].sample();
  const std::int64_t channels = w.shape[0].sample();
  return channels == conv.groups * group && channels % shop.routines.lanes == 0 && x.strides[1] == 1 &&
         shop.routines.weigh_taps(group) != nullptr;
}

std::unique_ptr<Kernel> make_channelwise(Workshop& shop, Step& step) {
  return std::make_unique<Channelwise>(shop, step);
}

}  // namespace ingot::cpu
