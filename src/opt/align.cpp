// Pads the input channels of convolutions, since an implicit GEMM loads K in aligned vectors. An RGB stem
// would then be mostly zeros, so a strided one is first tried as space-to-depth, and then with a shorter
// padding that a stem kernel can read.
#include <algorithm>
#include <bit>
#include <utility>

#include "base/check.h"
#include "opt/match.h"
#include "opt/passes.h"
#include "opt/rewrite.h"

namespace ingot::opt {
namespace {

/// x with zeros around it: `before` on each axis, and then as many as make up `shape`. What lies past `shape`
/// is cut off.
Value fitted(Builder& b, Value x, const std::vector<Dim>& before, const Shape& shape) {
  std::vector<Dim> after;
  for (int axis = 0; axis < x.rank(); ++axis) {
    const Dim room = shape[axis] - before[axis];
    if (room.sample() < x.dim(axis).sample()) x = b.slice(x, axis, 0, room);
    after.push_back(room - x.dim(axis));
  }
  return b.emit(op::Pad{before, after}, {x, b.scalar(x.dtype(), 0)});
}

Value with_channels(Builder& b, Value x, std::int64_t channels) {
  Shape shape = x.shape();
  shape[1] = channels;
  return fitted(b, x, std::vector<Dim>(x.rank(), 0), shape);
}

/// [n, c, h * rows, w * columns] -> [n, rows * columns * c, h, w]
Value space_to_depth(Builder& b, Value x, std::int64_t rows, std::int64_t columns) {
  const Dim height = x.dim(2).sample() / rows;
  const Dim width = x.dim(3).sample() / columns;
  const Value split = b.reshape(x, {x.dim(0), x.dim(1), height, rows, width, columns});
  return b.reshape(b.transpose(split, {0, 3, 5, 1, 2, 4}),
                   {x.dim(0), x.dim(1) * rows * columns, height, width});
}

bool is_strided_image_window(Value conv) {
  const op::Conv& op = *conv.as<op::Conv>();
  const auto is_plain = [](const WindowAxis& axis) {
    return axis.dilation == 1 && axis.pad.is_constant() && axis.pad.sample() >= 0 &&
           axis.output.is_constant() && axis.pad.sample() < axis.size;
  };
  return !op.transposed && op.window.size() == 2 && std::ranges::all_of(op.window, is_plain) &&
         op.window[0].stride * op.window[1].stride > 1 &&
         is_static(std::span(conv.input(0).shape()).subspan(2));
}

// A strided convolution == one of stride 1 over blocks of pixels, with its filters cut into the same blocks.
// The blocks have enough channels with little or no padding. A filter that does not fill its last block gets
// zeros there, which only integers can ignore: they would meet a NaN or an infinity outside the window.
Replacement stem_over_blocks(Builder& b, Value conv, std::int64_t multiple) {
  const Value x = conv.input(0);
  const Value weights = conv.input(1);
  const std::int64_t channels = weights.dim(1).sample();
  if (channels >= multiple || !is_strided_image_window(conv)) return std::nullopt;
  op::Conv op = *conv.as<op::Conv>();
  const WindowAxis rows = op.window[0];
  const WindowAxis columns = op.window[1];
  if (is_float(x.dtype()) && (rows.size % rows.stride != 0 || columns.size % columns.stride != 0))
    return std::nullopt;
  std::int64_t padded_channels = channels;
  while (padded_channels * rows.stride * columns.stride % multiple != 0) ++padded_channels;

  Shape image = {x.dim(0), padded_channels};
  Shape filters = {weights.dim(0), padded_channels};
  for (WindowAxis& axis : op.window) {
    const std::int64_t size = divide_up(axis.size, axis.stride);
    image.push_back((axis.output + size - 1) * axis.stride);
    filters.emplace_back(size * axis.stride);
    axis = {.size = size, .output = axis.output};
  }
  const std::int64_t terms = product(std::span(filters).subspan(1)).sample();
  if (terms > multiple * rows.size * columns.size) return std::nullopt;
  const auto blocks = [&](Value padded) { return space_to_depth(b, padded, rows.stride, columns.stride); };
  return b.emit(std::move(op), {blocks(fitted(b, x, {0, 0, rows.pad, columns.pad}, image)),
                                blocks(fitted(b, weights, {0, 0, 0, 0}, filters))});
}

// The same for a signal, such as audio, whose window is made of whole blocks of samples.
Replacement signal_over_blocks(Builder& b, Value conv, std::int64_t multiple) {
  op::Conv op = *conv.as<op::Conv>();
  const WindowAxis axis = op.window[0];
  const std::int64_t channels = conv.input(1).dim(1).sample();
  const std::int64_t size = axis.size / axis.stride;
  if (op.transposed || op.window.size() != 1 || channels >= multiple || axis.stride == 1 ||
      axis.dilation != 1 || axis.size % axis.stride != 0 || axis.pad != 0 ||
      decide_less(conv.input(0).dim(2), (axis.output + size - 1) * axis.stride))
    return std::nullopt;
  const auto blocks = [&](Value x, const Dim& count) {
    const Value split =
        b.reshape(b.slice(x, 2, 0, count * axis.stride), {x.dim(0), channels, count, axis.stride});
    return with_channels(
        b, b.reshape(b.transpose(split, {0, 1, 3, 2}), {x.dim(0), channels * axis.stride, count}),
        round_up(channels * axis.stride, multiple));
  };
  op.window = {{.size = size, .output = axis.output}};
  return b.emit(std::move(op), {blocks(conv.input(0), axis.output + size - 1), blocks(conv.input(1), size)});
}

/// For a window of stride 2, a half or a quarter of `multiple` if that holds the channels. Kernels read such
/// short pixels faster than whole ones that are mostly padding.
std::optional<std::int64_t> short_pixel(Value conv, std::int64_t multiple) {
  const op::Conv& op = *conv.as<op::Conv>();
  const Value weights = conv.input(1);
  const auto is_halved = [](const WindowAxis& axis) { return axis.stride == 2 && axis.dilation == 1; };
  if (!is_float(weights.dtype()) || op.transposed || op.window.size() != 2 ||
      !std::ranges::all_of(op.window, is_halved))
    return std::nullopt;
  const auto channels = static_cast<std::int64_t>(std::bit_ceil<std::uint64_t>(weights.dim(1).sample()));
  return 2 * channels <= multiple ? std::optional(std::max(channels, multiple / 4)) : std::nullopt;
}

/// The convolution with more channels, and with its padding across stored, so that each row of a window is
/// one run of memory.
Value over_whole_rows(Builder& b, Value conv, std::int64_t channels) {
  const Value x = conv.input(0);
  op::Conv op = *conv.as<op::Conv>();
  WindowAxis& across = op.window[1];
  const Shape image = {x.dim(0), channels, x.dim(2), (across.output - 1) * across.stride + across.size};
  const Value padded = fitted(b, x, {0, 0, 0, std::exchange(across.pad, 0)}, image);
  return b.emit(std::move(op), {padded, with_channels(b, conv.input(1), channels)});
}

Replacement aligned(Builder& b, Value conv, int alignment) {
  const Value x = conv.input(0);
  const Value weights = conv.input(1);
  const std::int64_t multiple = alignment / static_cast<std::int64_t>(size_of(x.dtype()));
  const std::int64_t channels = weights.dim(1).sample();
  // Matrix kernels take no other types, so padding those would be wasted.
  const bool suits = size_of(x.dtype()) == 1 || (is_float(x.dtype()) && x.dtype() != DType::f64);
  if (!suits || multiple <= 1 || conv.as<op::Conv>()->groups != 1 || channels % multiple == 0)
    return std::nullopt;
  if (const Replacement stem = stem_over_blocks(b, conv, multiple)) return stem;
  if (const Replacement stem = signal_over_blocks(b, conv, multiple)) return stem;
  const std::optional<std::int64_t> few = short_pixel(conv, multiple);
  const std::int64_t padded = few.value_or(round_up(channels, multiple));
  if (padded == channels) return std::nullopt;
  if (padded == multiple && is_strided_image_window(conv)) return over_whole_rows(b, conv, padded);
  return b.emit(conv.node->op, {with_channels(b, x, padded), with_channels(b, weights, padded)});
}

}  // namespace

bool align_convolutions(Graph& graph, int alignment) {
  Builder b(graph);
  bool changed = false;
  for (std::size_t id = 0, count = graph.nodes().size(); id < count; ++id) {
    Node& node = *graph.nodes()[id];
    if (!node.as<op::Conv>()) continue;
    Graph::update_inputs(node);
    b.set_origin(node.origin);
    if (const Replacement conv = aligned(b, node.result(), alignment)) {
      graph.replace(node, {*conv});
      changed = true;
    }
  }
  if (changed) graph.tidy();
  return changed;
}

}  // namespace ingot::opt
