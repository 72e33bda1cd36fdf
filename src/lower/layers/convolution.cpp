#include "lower/idioms.h"
#include "lower/layers/caches.h"
#include "lower/layers/window.h"
#include "lower/math/activations.h"

namespace ingot::lowering {
namespace {

Value convolved(Context& c, Value x, Value w) {
  return with_bias(c.b, c.b.emit(convolution_of(c, x, w, x.dtype()), {x, w}), c.optional_input(2), 1);
}

Value channels_last_convolution(Context& c) {
  Builder& b = c.b;
  return b.move_axis(convolved(c, b.move_axis(c.input(0), -1, 1), b.move_axis(c.input(1), -1, 1)), 1, -1);
}

/// The convolution, plus any residual, and then an activation. Only the images have their channels last.
template <int channel_axis>
Value fused_convolution(Context& c) {
  Builder& b = c.b;
  require_rank_from(c.input(0), 3);
  Value y = b.move_axis(convolved(c, b.move_axis(c.input(0), channel_axis, 1), c.input(1)), 1, channel_axis);
  if (c.has_input(3)) {
    require_shape(c.input(3), y.shape(), "the residual");
    y = b.add(y, c.input(3));
  }
  return with_fused_activation(c, y);
}

std::vector<WindowAxis> transposed_window(Context& c, Value x, Value w) {
  const std::size_t count = x.rank() - 2;
  const Extents strides = window_attribute(c, "strides", count, 1);
  const Extents dilations = window_attribute(c, "dilations", count, 1);
  const Extents pads = window_attribute(c, "pads", 2 * count, 0);
  const Extents extra = window_attribute(c, "output_padding", count, 0);
  const std::string rule = c.choice("auto_pad", {"NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID", ""});
  Extents outputs = c.integers("output_shape");
  if (outputs.size() == count + 2) outputs.erase(outputs.begin(), outputs.begin() + 2);
  INGOT_REQUIRE(outputs.empty() || outputs.size() == count, "the output shape {} does not suit {}", outputs,
                x.type());

  std::vector<WindowAxis> window;
  for (int i = 0; i < count; ++i) {
    WindowAxis& axis = window.emplace_back(WindowAxis{w.dim(i + 2).fix(), strides[i], dilations[i]});
    const Dim unpadded = (x.dim(i + 2) - 1) * axis.stride + Dim(axis.size - 1) * axis.dilation + 1 + extra[i];
    if (!outputs.empty() || rule.starts_with("SAME")) {
      axis.output = outputs.empty() ? x.dim(i + 2) * axis.stride : outputs[i];
      const Dim total = decide_max(unpadded - axis.output, 0);
      axis.pad = rule == "SAME_UPPER" ? floor_div(total, 2) : ceil_div(total, 2);
    } else if (rule == "VALID") {
      axis.output = unpadded;
    } else {
      axis.pad = pads[i];
      axis.output = unpadded - pads[i] - pads[i + count];
    }
  }
  return window;
}

Value transposed_convolution(Context& c) {
  Builder& b = c.b;
  const Value x = c.input(0);
  require_rank_from(x, 3);
  const Value w = c.input(1, x.rank());
  const std::int64_t groups = c.positive("group", 1);
  // ONNX has the weights as [in, out / groups, ...].
  const Value grouped =
      replace_axes(b, w, 0, 1, {groups, divided(w.dim(0), groups, "the number of input channels")});
  const Value weights = merge_axes(b, b.move_axis(grouped, 2, 1), 0, 2);
  const op::Conv conv{transposed_window(c, x, w), groups, /*transposed=*/true, x.dtype()};
  return with_bias(b, b.emit(conv, {x, weights}), c.optional_input(2), 1);
}

void causal_convolution(Context& c) {
  Builder& b = c.b;
  if (c.integer("ndim", 1) != 1 || c.flag("state_update_capacity") || c.flag("state_length") ||
      c.flag("input_channel_offset") || c.flag("input_channels") ||
      c.integer("state_channels_last", -1) != -1)
    fail<UnsupportedError>(
        "Ingot convolves causally along one axis, over all channels, with the usual state");
  const bool channels_last = c.flag("channels_last");
  const Value given = c.input(0);
  require_rank_from(given, 3);
  const auto channels_first = [&](Value x) {
    return channels_last ? transposed(b, merge_axes(b, x, 2, x.rank())) : x;
  };
  const auto as_given = [&](Value x) {
    return channels_last ? replace_axes(b, transposed(b, x), 2, 3, subshape(given.shape(), 2, given.rank()))
                         : x;
  };
  const Value x = channels_first(channels_last ? given : c.input(0, 3));
  const Value w = c.input(1, 3);
  const WindowAxis axis{.size = w.dim(2).fix(), .dilation = c.positive("dilation", 1), .output = x.dim(2)};
  const Shape state = {x.dim(0), x.dim(1), Dim(axis.size - 1) * axis.dilation};
  const Value past = c.has_input(3) ? channels_first(last_state(c, c.input(3))) : b.full(x.dtype(), state, 0);
  require_shape(past, state, "the past state");
  const Value history = b.concat({past, x}, 2);
  const op::Conv conv{
      .window = {axis}, .groups = std::max<std::int64_t>(x.dim(1).fix(), 1), .result = wide_type(x.dtype())};
  Value y = with_bias(b, b.emit(conv, {history, w}), c.has_input(2) ? widened(b, c.input(2)) : Value(), 1);
  if (c.choice("activation", {"none", "silu", "swish"}) != "none") y = b.map(Fn::silu, y);
  c.set_output(0, as_given(b.cast(y, x.dtype())));
  c.set_output(1, recent_states(c, x.dim(2), [&](const Dim& tokens) {
                 return as_given(b.slice(history, 2, tokens, state[2]));
               }));
}

Value columns_to_image(Context& c) {
  Builder& b = c.b;
  const Value columns = c.input(0, 3);
  const Shape image = c.sizes_of(c.input(1));
  const Extents block = c.integers_of(c.input(2));
  const Window window = window_of(c, image, block);
  const Dim channels = divided(columns.dim(1), product(to_shape(block)), "the height of the columns");
  require_shape(columns, {columns.dim(0), columns.dim(1), product(window.outputs())}, "the columns");
  // Each tap of each window is a row that is added to its pixel's, and those in the padding to a spare one.
  const Taps taps = taps_of(b, window, image);
  const Dim pixels = product(image);
  const Value rows = flattened(b, b.select(taps.is_inside, taps.positions, b.size(pixels)));
  const Dim planes = columns.dim(0) * channels;
  const Value updates = transposed(b, b.reshape(columns, {planes, rows.dim(0)}));
  const Value sums =
      b.emit(op::Scatter{Combine::sum}, {b.full(columns.dtype(), {pixels + 1, planes}, 0), rows, updates});
  return b.reshape(transposed(b, b.slice(sums, 0, 0, pixels)), joined({columns.dim(0), channels}, image));
}

}  // namespace

void add_convolution(OperatorTable& table) {
  table.add("Conv", +[](Context& c) { return convolved(c, c.input(0), c.input(1)); });
  table.add("ConvTranspose", transposed_convolution);
  table.add("CausalConvWithState", causal_convolution);
  table.add("Col2Im", columns_to_image);
  table.add("com.microsoft.CausalConvWithState", causal_convolution);
  table.add("com.microsoft.FusedConv", fused_convolution<1>);
  table.add("com.microsoft.NhwcFusedConv", fused_convolution<-1>);
  table.add("com.microsoft.NhwcConv", channels_last_convolution);
}

}  // namespace ingot::lowering
