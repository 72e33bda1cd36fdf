#include "targets/cpu/channelwise.h"

#include <algorithm>

#include "base/check.h"
#include "base/parallel.h"
#include "targets/cpu/maps.h"
#include "targets/cpu/product.h"

namespace ingot::cpu {
namespace {

/// A pool, or a convolution in which each channel is a group.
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
    const Dim taps = product(std::span(w.shape).subspan(1));
    weights_ = View{w.buffer, w.dtype, {taps, w.shape[0]}, {1, taps}, w.offset};
    held_weights_ = shop.add_temporary(step, {held_type(dtype_), weights_->shape});
  }

  std::string name() const override { return weights_ ? "depthwise convolution" : "pool"; }

  void run(const Frame& frame) const override {
    const Window window(frame, x_, axes_, transposed_);
    WindowFold fold{routines_, window, epilogue_, dtype_, frame(x_.shape[1]), combine_};
    if (weights_) {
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
};

}  // namespace

void WindowFold::run(const Frame& frame) const {
  const DType held = held_type(dtype);
  const Map add_tap =
      weights != nullptr ? find_multiply_add(routines, held) : find_map(routines, function_of(combine), held);
  const Placement placement = epilogue.place(frame);
  const std::int64_t width = std::min(channels, tile_elements / 8);
  const std::int64_t height = tile_elements / width;
  const std::int64_t tile_bytes = tile_elements * size_of(held);

  constexpr std::int64_t terms_per_task = 1 << 15;
  parallel_for(
      window.pixels(), divide_up(terms_per_task, channels * window.taps()),
      [&](std::int64_t begin, std::int64_t end) {
        Epilogue::Runner runner(epilogue, placement, width);
        const Matrix sums{held, working_memory(Purpose::sums, tile_bytes), width};
        const Matrix room{held, working_memory(Purpose::rows, tile_bytes), width};
        fill_with_identity(combine, dtype, room.data, 1);
        const std::uint64_t identity = *static_cast<std::uint64_t*>(room.data);
        for (std::int64_t pixel = begin; pixel < end;) {
          const Window::Line line = window.line(pixel, std::min(end, pixel + height));
          for (std::int64_t channel = 0; channel < channels; channel += width) {
            const std::int64_t count = std::min(width, channels - channel);
            fill(held, sums.data, line.count * width, &identity);
            for (std::int64_t tap = 0; tap < window.taps(); ++tap) {
              const Window::Reach reach = window.reach(line, tap);
              if (reach.count == 0) continue;
              const Matrix terms =
                  rows_of(reach.input, {0, reach.count, channel + tap * channels_per_tap, count}, room);
              const Block reached{sums.from(reach.first, 0).data, reach.step * width};
              const Block factors{weights != nullptr ? advance(weights, held, tap * channels + channel)
                                                     : nullptr};
              add_tap({{reached, {terms.data, terms.row_stride}, factors}, reached, reach.count, count});
            }
            runner.run(sums, pixel, line.count, channel, count);
          }
          pixel += line.count;
        }
      });
}

std::unique_ptr<Kernel> make_channelwise(Workshop& shop, Step& step) {
  return std::make_unique<Channelwise>(shop, step);
}

}  // namespace ingot::cpu
