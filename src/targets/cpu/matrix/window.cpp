#include "targets/cpu/matrix/window.h"

#include <algorithm>
#include <numeric>

#include "base/check.h"

namespace ingot::cpu {

Window::Window(const Frame& frame, const View& x, std::span<const WindowAxis> axes, bool transposed)
    : transposed_(transposed),
      x_{x.dtype, frame.data(x), frame(x.strides[0]), frame(x.shape[1]) == 1 ? 1 : frame(x.strides[1])},
      pixels_(frame(x.shape[0])) {
  for (std::size_t i = 0; i < axes.size(); ++i) {
    const WindowAxis& axis = axes[i];
    axes_.push_back({axis.size, axis.stride, axis.dilation, frame(axis.pad), frame(axis.output),
                     frame(x.shape[i + 2]), frame(x.strides[i + 2])});
    pixels_ *= axes_.back().output;
    taps_ *= axis.size;
  }
  if (axes_.empty()) axes_.emplace_back();
}

Window::Line Window::line(std::int64_t pixel, std::int64_t end) const {
  const std::int64_t length = last_axis().output;
  return {pixel / length, pixel % length, std::min(end - pixel, length - pixel % length)};
}

Window::Reach Window::reach(const Line& line, std::int64_t tap) const {
  const Axis& last = last_axis();
  const std::int64_t shift = tap % last.size * last.dilation - last.pad;
  tap /= last.size;
  std::int64_t image = line.number;
  std::int64_t offset = 0;
  for (auto axis = axes_.rbegin() + 1; axis != axes_.rend(); ++axis) {
    const std::int64_t output = image % axis->output;
    const std::int64_t moved = tap % axis->size * axis->dilation - axis->pad;
    if (transposed_ && (output - moved) % axis->stride != 0) return {};
    const std::int64_t input = transposed_ ? (output - moved) / axis->stride : output * axis->stride + moved;
    if (input < 0 || input >= axis->input) return {};
    offset += input * axis->input_stride;
    image /= axis->output;
    tap /= axis->size;
  }

  // Position p on the coarser side is p * stride + shift on the finer one. Each side bounds the range of p.
  const std::int64_t line_end = line.first + line.count;
  const auto first_reaching = [&](std::int64_t fine) {
    return divide_up(std::max<std::int64_t>(fine - shift, 0), last.stride);
  };
  const std::int64_t begin =
      transposed_ ? first_reaching(line.first) : std::max(line.first, first_reaching(0));
  const std::int64_t end = transposed_ ? std::min(last.input, first_reaching(line_end))
                                       : std::min(line_end, first_reaching(last.input));
  if (begin >= end) return {};
  const std::int64_t fine = begin * last.stride + shift;
  offset += image * x_.row_stride + (transposed_ ? begin : fine) * last.input_stride;
  return {.first = (transposed_ ? fine : begin) - line.first,
          .step = transposed_ ? last.stride : 1,
          .count = end - begin,
          .input = {x_.dtype, advance(x_.data, x_.dtype, offset),
                    last.input_stride * (transposed_ ? 1 : last.stride), x_.column_stride}};
}

std::optional<Matrix> Window::as_matrix() const {
  std::int64_t pixels = 1;
  std::int64_t step = 0;
  const auto continues = [&](std::int64_t size, std::int64_t stride) {
    if (pixels == 1) step = stride;
    const bool even = size == 1 || stride == pixels * step;
    pixels *= size;
    return even;
  };
  for (auto axis = axes_.rbegin(); axis != axes_.rend(); ++axis) {
    const bool is_inside =
        axis->size == 1 && axis->pad == 0 && (axis->output - 1) * axis->stride < axis->input;
    if (!is_inside || !continues(axis->output, axis->stride * axis->input_stride)) return std::nullopt;
  }
  if (!continues(pixels_ / pixels, x_.row_stride)) return std::nullopt;
  return Matrix{x_.dtype, x_.data, step, x_.column_stride};
}

bool Window::has_adjacent_taps(std::int64_t channels) const {
  return x_.column_stride == 1 && last_axis().dilation * last_axis().input_stride == channels;
}

}  // namespace ingot::cpu
