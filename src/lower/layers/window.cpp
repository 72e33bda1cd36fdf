#include "lower/layers/window.h"

#include <algorithm>

#include "lower/idioms.h"

namespace ingot::lowering {

Shape Window::outputs() const {
  Shape shape;
  for (const WindowAxis& axis : axes) shape.push_back(axis.output);
  return shape;
}

Extents window_attribute(const Context& c, const char* name, std::size_t count, std::int64_t least) {
  Extents values = c.integers(name);
  if (values.empty()) values.assign(count, least);
  INGOT_REQUIRE(values.size() == count &&
                    std::ranges::all_of(values, [&](std::int64_t value) { return value >= least; }),
                "the attribute '{}' must hold {} values of at least {}, but is {}", name, count, least,
                values);
  return values;
}

Window window_of(const Context& c, const Shape& input, const Extents& kernel) {
  const std::size_t count = input.size();
  INGOT_REQUIRE(kernel.size() == count && count > 0, "a window of {} does not suit the spatial sizes {}",
                kernel, input);
  const Extents strides = window_attribute(c, "strides", count, 1);
  const Extents dilations = window_attribute(c, "dilations", count, 1);
  const Extents pads = window_attribute(c, "pads", 2 * count, 0);
  const std::string rule = c.choice("auto_pad", {"NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID", ""});
  Window window;
  for (std::size_t i = 0; i < count; ++i) {
    INGOT_REQUIRE(kernel[i] > 0 && kernel[i] <= std::max(input[i].sample(), longest_overhanging_window),
                  "a window of {} does not suit the spatial sizes {}", kernel, input);
    WindowAxis& axis = window.axes.emplace_back(WindowAxis{kernel[i], strides[i], dilations[i]});
    const std::int64_t reach = checked_add(checked_mul(axis.size - 1, axis.dilation), 1);
    Dim& after = window.pads_after.emplace_back();
    if (rule.starts_with("SAME")) {
      axis.output = ceil_div(input[i], axis.stride);
      Dim total = (axis.output - 1) * axis.stride + reach - input[i];
      if (reach < axis.stride) total = decide_max(total, 0);
      axis.pad = rule == "SAME_UPPER" ? floor_div(total, 2) : ceil_div(total, 2);
      after = total - axis.pad;
      continue;
    }
    if (rule != "VALID") {
      axis.pad = pads[i];
      after = pads[i + count];
    }
    const Dim room = input[i] + axis.pad + after - reach;
    axis.output = floor_div(room, axis.stride) + 1;
    if (c.flag("ceil_mode")) {
      axis.output = ceil_div(room, axis.stride) + 1;
      // A window may not start in the padding at the end, which takes a short window or a long padding.
      const bool may_start_outside = after.sample() + axis.stride > reach;
      if (may_start_outside && !decide_less((axis.output - 1) * axis.stride, input[i] + axis.pad))
        axis.output += -1;
    }
    INGOT_REQUIRE(axis.output.sample() > 0 || input[i] == 0,
                  "a window that spans {} does not fit spatial axis {}, whose size is {} with its padding",
                  reach, i, (room + reach).sample());
  }
  return window;
}

Window pool_window(const Context& c, Value x) {
  require_rank_from(x, 3);
  return window_of(c, subshape(x.shape(), 2, x.rank()), c.integers("kernel_shape"));
}

op::Conv convolution_of(const Context& c, Value x, Value w, DType result) {
  INGOT_REQUIRE(x.rank() >= 3 && w.rank() == x.rank(), "cannot convolve {} with the weights {}", x.type(),
                w.type());
  Extents kernel = c.integers("kernel_shape");
  for (int axis = 2; !c.has("kernel_shape") && axis < w.rank(); ++axis) kernel.push_back(w.dim(axis).fix());
  return {.window = window_of(c, subshape(x.shape(), 2, x.rank()), kernel).axes,
          .groups = c.positive("group", 1),
          .result = result};
}

Value tap_positions(Builder& b, const WindowAxis& axis) {
  const Value starts = b.sub(b.mul(positions(b, axis.output, 0, 2), b.size(axis.stride)), b.size(axis.pad));
  return b.add(starts, b.mul(positions(b, axis.size, 1, 2), b.size(axis.dilation)));
}

Taps taps_of(Builder& b, const Window& window, const Shape& input) {
  const int count = static_cast<int>(input.size());
  std::vector<Value> coordinates;
  Value is_inside = b.scalar(DType::boolean, 1);
  for (int i = 0; i < count; ++i) {
    Shape shape(2 * count, 1);
    shape[i] = window.axes[i].size;
    shape[count + i] = window.axes[i].output;
    const Value coordinate = b.reshape(transposed(b, tap_positions(b, window.axes[i])), shape);
    is_inside = both(b, is_inside, is_within(b, coordinate, 0, input[i]));
    coordinates.push_back(clamped(b, coordinate, 0, b.size(input[i] - 1)));
  }
  const auto as_matrix = [&](Value x) { return merge_axes(b, merge_axes(b, x, 0, count), 1, count + 1); };
  return {as_matrix(linear_index(b, coordinates, input)), as_matrix(is_inside)};
}

Value average_pool(const Context& c, Value x) {
  Builder& b = c.b;
  const Window window = pool_window(c, x);
  const bool counts_padding = c.flag("count_include_pad");
  const Value sums = b.emit(op::Pool{Combine::sum, window.axes}, {widened(b, x)});
  Value count = b.size(1);
  for (int i = 0; i < std::ssize(window.axes); ++i) {
    const WindowAxis& axis = window.axes[i];
    const Dim& after = window.pads_after[i];
    if (!c.flag("ceil_mode") && (counts_padding || (axis.pad == 0 && after == 0))) {
      count = b.mul(count, b.size(axis.size));
      continue;
    }
    const Dim& size = x.dim(i + 2);
    const Value counted = is_within(b, tap_positions(b, axis), counts_padding ? -axis.pad : 0,
                                    counts_padding ? size + after : size);
    const Value along_axis = flattened(b, b.reduce(Combine::sum, b.cast(counted, DType::i64), {1}));
    count = b.mul(count, placed(b, along_axis, i + 2, x.rank()));
  }
  return b.cast(b.div(sums, b.cast(b.max(count, 1), sums.dtype())), x.dtype());
}

}  // namespace ingot::lowering
