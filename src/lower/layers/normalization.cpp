#include <algorithm>
#include <cmath>

#include "lower/idioms.h"
#include "lower/layers/quantization.h"
#include "lower/layers/window.h"
#include "lower/math/reductions.h"
#include "ref/fold.h"

namespace ingot::lowering {
namespace {

/// Applies `along` to the node's axis. Before opset 13, that axis and all after it count as one.
template <Value (*along)(Builder&, Value, int)>
Value along_axis(Context& c) {
  const Value x = c.input(0);
  if (c.opset >= 13) return along(c.b, x, c.axis("axis", -1, x.rank()));
  const int axis = c.axis("axis", std::min(1, x.rank() - 1), x.rank());
  return c.b.reshape(along(c.b, merge_axes(c.b, x, axis, x.rank()), axis), x.shape());
}

Value softmax(Builder& b, Value x, int axis) { return b.emit(op::Softmax{axis}, {x}); }
Value log_softmax(Builder& b, Value x, int axis) {
  return b.emit(op::Softmax{.axis = axis, .log = true}, {x});
}

Value hardmax(Builder& b, Value x, int axis) {
  return b.cast(
      b.equal(position_of_extreme(b, Combine::max, x, axis), positions(b, x.dim(axis), axis, x.rank())),
      x.dtype());
}

Value variance(Builder& b, Value x, Value average, const std::vector<int>& axes) {
  const Value deviation = b.sub(x, average);
  return mean(b, b.mul(deviation, deviation), axes);
}

/// Whether the value is a constant, with no magnitude above `limit`.
bool is_known_within(Value value, double limit) {
  const std::optional<Tensor> known = value.node->is_constant ? ref::known_tensor(value) : std::nullopt;
  return known && std::ranges::all_of(known->to_doubles(), [&](double x) { return std::fabs(x) <= limit; });
}

void batch_normalization(Context& c) {
  Builder& b = c.b;
  const Value x = c.input(0);
  require_rank_from(x, 1);
  const DType wide = wide_type(x.dtype());
  const int channel_axis = std::min(1, x.rank() - 1);
  const Shape shape =
      x.rank() == 1 ? Shape{1} : subshape(x.shape(), 1, c.flag("spatial", true) ? 2 : x.rank());
  const auto parameter = [&](int number) {
    require_shape(c.input(number), shape, "each scale, bias, mean and variance");
    return placed(b, b.cast(c.input(number), wide), channel_axis, x.rank());
  };
  Value average = parameter(3);
  Value spread = parameter(4);
  if (c.flag("training_mode")) {
    std::vector<int> axes = axis_range(2, x.rank());
    axes.push_back(0);
    const double momentum = c.real("momentum", 0.9);
    const auto updated = [&](int number, Value current) {
      const Value blend = b.add(b.mul(parameter(number), momentum), b.mul(current, 1 - momentum));
      return b.cast(b.reshape(blend, shape), c.input(number).dtype());
    };
    average = mean(b, widened(b, x), axes);
    spread = variance(b, widened(b, x), average, axes);
    c.set_output(1, updated(3, average));
    c.set_output(2, updated(4, spread));
  }
  const Value factor = b.div(parameter(1), b.map(Fn::sqrt, b.add(spread, c.real("epsilon", 1e-5))));
  const Value shift = b.sub(parameter(2), b.mul(average, factor));
  // In 16 bits a large factor overflows, and a large shift cancels the digits of the product.
  constexpr double largest_factor = 1024;
  constexpr double largest_shift = 8;
  const bool stays =
      x.dtype() == wide || (is_known_within(factor, largest_factor) && is_known_within(shift, largest_shift));
  const DType type = stays ? x.dtype() : wide;
  c.set_output(0,
               b.cast(b.add(b.mul(b.cast(x, type), b.cast(factor, type)), b.cast(shift, type)), x.dtype()));
}

/// Normalises each of `groups` runs of channels in x [batch, channels, ...]. Inputs 1 and 2 hold a scale and
/// a shift for each channel or, in opset 18, for each group.
Value normalize_groups(Context& c, Value x, const Dim& groups) {
  Builder& b = c.b;
  require_rank_from(x, 2);
  const Dim channels = x.dim(1);
  const Dim group_size = groups == channels ? 1 : divided(channels, groups, "the number of channels");
  const Value grouped = group_size == 1 ? x : replace_axes(b, x, 1, 2, {groups, group_size});
  const op::Normalize normalize{axis_range(2, grouped.rank()), true, c.real("epsilon", 1e-5)};
  const auto parameter = [&](int number) {
    Value values = b.cast(c.input(number, 1), x.dtype());
    if (c.node.domain.empty() && c.opset < 21 && values.dim(0) == groups)
      values = repeat_each(b, values, 0, group_size);
    require_shape(values, {channels}, "the scale and the bias");
    return placed(b, values, 1, x.rank());
  };
  const Value normalized = b.reshape(b.emit(normalize, {grouped}), x.shape());
  return b.add(b.mul(normalized, parameter(1)), parameter(2));
}

Value instance_normalization(Context& c) {
  require_rank_from(c.input(0), 2);
  return normalize_groups(c, c.input(0), c.input(0).dim(1));
}

/// GroupNorm, and SkipGroupNorm, which first adds a skip connection and a bias.
void group_norm_with_activation(Context& c) {
  Builder& b = c.b;
  require_rank_from(c.input(0), 2);
  const int channel_axis = c.flag("channels_last", true) ? -1 : 1;
  Value x = b.move_axis(c.input(0), channel_axis, 1);
  if (c.has_input(3)) {
    const Value skip = c.input(3).rank() == 2 ? placed(b, c.input(3), 0, x.rank())
                                              : b.move_axis(c.input(3, x.rank()), channel_axis, 1);
    x = with_bias(b, b.add(x, b.broadcast(skip, x.shape())), c.optional_input(4), 1);
  }
  const Value y = normalize_groups(c, x, c.positive("groups"));
  c.set_output(0, b.move_axis(c.flag("activation") ? b.map(Fn::silu, y) : y, 1, channel_axis));
  c.set_output(1, b.move_axis(x, 1, channel_axis));
}

/// Normalises each run of the last axis that is as long as the scale.
Value gated_rms_norm(Context& c) {
  Builder& b = c.b;
  const Value x = c.input(0);
  require_rank_from(x, 1);
  require_shape(c.input(2), x.shape(), "the gate");
  const Value scale = widened(b, c.input(1, 1));
  const Value runs = replace_axes(b, widened(b, x), x.rank() - 1, x.rank(),
                                  {divided(x.dim(-1), scale.dim(0), "the last axis"), scale.dim(0)});
  const Value y = b.mul(b.emit(op::Normalize{{x.rank()}, false, c.real("epsilon", 1e-5)}, {runs}), scale);
  const Fn gate = c.choice("activation", {"silu", "swish", "sigmoid"}) == "sigmoid" ? Fn::sigmoid : Fn::silu;
  return b.cast(b.mul(b.reshape(y, x.shape()), b.map(gate, widened(b, c.input(2)))), x.dtype());
}

/// Over all the axes from the node's on. The bias's rows repeat in turn, or else each in place.
Value bias_softmax(Context& c) {
  Builder& b = c.b;
  const Value x = c.input(0);
  const int axis = c.axis("axis", 1, x.rank());
  const Dim width = product(subshape(x.shape(), axis, x.rank()));
  const Dim rows = divided(c.input(1).type().elements(), width, "the size of the bias");
  const Dim copies = divided(product(subshape(x.shape(), 0, axis)), rows, "the number of rows");
  const bool in_place = c.flag("is_inner_broadcast");
  const Value sum = b.add(b.reshape(x, in_place ? Shape{rows, copies, width} : Shape{copies, rows, width}),
                          b.reshape(c.input(1), in_place ? Shape{rows, 1, width} : Shape{1, rows, width}));
  return b.reshape(softmax(b, sum, 2), x.shape());
}

/// Sets output 0, and the mean and inverse deviation if they are wanted. A null shift is left out.
void normalize_layer(Context& c, Value x, const op::Normalize& normalize, Value scale, Value shift,
                     int inverse_output) {
  Builder& b = c.b;
  Value y = b.cast(b.emit(normalize, {x}), scale.dtype());
  y = b.mul(y, b.broadcast(scale, x.shape()));
  c.set_output(0, shift ? b.add(y, b.broadcast(shift, x.shape())) : y);
  if (!c.wants(1) && !c.wants(inverse_output)) return;
  const DType stash = c.dtype("stash_type", DType::f32);
  const Value wide = widened(b, x);
  const Value average = normalize.centered ? mean(b, wide, normalize.axes) : b.scalar(wide.dtype(), 0);
  const Value inverse =
      b.map(Fn::rsqrt, b.add(variance(b, wide, average, normalize.axes), normalize.epsilon));
  c.set_output(1, b.cast(b.broadcast(average, inverse.shape()), stash));
  c.set_output(inverse_output, b.cast(inverse, stash));
}

template <bool centered>
void layer_normalization(Context& c) {
  const Value x = c.input(0);
  const op::Normalize normalize{axis_range(c.axis("axis", -1, x.rank()), x.rank()), centered,
                                c.real("epsilon", 1e-5)};
  normalize_layer(c, x, normalize, c.input(1), c.optional_input(2), centered ? 2 : 1);
}

template <bool centered>
void skip_layer_normalization(Context& c) {
  Builder& b = c.b;
  const Value x = c.input(0);
  require_rank_from(x, 2);
  const int last = x.rank() - 1;
  const Value sum =
      b.add(with_bias(b, x, c.optional_input(centered ? 4 : 3), last), b.broadcast(c.input(1), x.shape()));
  normalize_layer(c, sum, {{last}, centered, c.real("epsilon", 1e-12)}, c.input(2),
                  centered ? c.optional_input(3) : Value(), 2);
  c.set_output(3, sum);
}

/// In the quantized form, each of inputs 2 to 6 has its scale 6 inputs later, and its zero point 11.
template <bool is_quantized>
void embed_layer_normalization(Context& c) {
  Builder& b = c.b;
  const Value tokens = c.input(0, 2);
  const auto real = [&](int number, Value values) {
    return is_quantized ? dequantized(b, {values, c.scalar_input(number + 6), c.scalar_input(number + 11)})
                        : values;
  };
  const auto looked_up = [&](int table, Value ids) {
    return real(table, b.gather(c.input(table, 2), checked_position(b, ids, c.input(table, 2).dim(0)), 0));
  };
  const bool has_positions = !is_quantized && c.has_input(8);
  Value sum = b.add(looked_up(2, tokens),
                    looked_up(3, has_positions ? c.input(8, 2) : positions(b, tokens.dim(1), 1, 2)));
  if (c.has_input(1)) sum = b.add(sum, looked_up(4, c.input(1, 2)));
  const Value normalized = b.emit(op::Normalize{{2}, true, c.real("epsilon", 1e-12)}, {sum});
  c.set_output(0, b.add(b.mul(normalized, real(5, c.input(5))), real(6, c.input(6))));
  const Value present =
      c.has_input(7) ? b.equal(c.input(7, 2), 1) : b.full(DType::boolean, tokens.shape(), 0);
  c.set_output(1, drop_axes(b, b.reduce(Combine::sum, b.cast(present, DType::i32), {1}), {1}));
  c.set_output(2, sum);
}

Value mean_variance_normalization(Context& c) {
  Builder& b = c.b;
  const Value x = widened(b, c.input(0));
  std::vector<int> axes =
      normalized_axes(c.has("axes") ? to_shape(c.integers("axes")) : Shape{0, 2, 3}, x.rank());
  if (axes.empty()) axes = axis_range(0, x.rank());
  const Value average = mean(b, x, axes);
  const Value deviation = b.add(b.map(Fn::sqrt, variance(b, x, average, axes)), c.real("epsilon", 1e-9));
  return b.cast(b.div(b.sub(x, average), deviation), c.input(0).dtype());
}

Value lp_normalization(Context& c) {
  Builder& b = c.b;
  const Value x = widened(b, c.input(0));
  const std::int64_t p = c.integer("p", 2);
  INGOT_REQUIRE(p == 1 || p == 2, "p must be 1 or 2, not {}", p);
  Value norm =
      b.reduce(Combine::sum, p == 1 ? b.map(Fn::abs, x) : b.mul(x, x), {c.axis("axis", -1, x.rank())});
  if (p == 2) norm = b.map(Fn::sqrt, norm);
  return b.cast(masked(b, negated(b, b.equal(norm, 0)), b.div(x, norm)), c.input(0).dtype());
}

Value local_response_normalization(Context& c) {
  Builder& b = c.b;
  const Value x = widened(b, c.input(0));
  require_rank_from(x, 2);
  const std::int64_t size = c.positive("size");
  INGOT_REQUIRE(size <= longest_overhanging_window, "a window of {} channels does not suit {}", size,
                x.type());
  const Value squares =
      b.reshape(b.mul(x, x), {x.dim(0), 1, x.dim(1), product(subshape(x.shape(), 2, x.rank()))});
  const op::Pool across_channels{
      Combine::sum, {{.size = size, .pad = (size - 1) / 2, .output = x.dim(1)}, {.output = squares.dim(3)}}};
  const Value sums = b.reshape(b.emit(across_channels, {squares}), x.shape());
  const Value base = b.add(b.mul(sums, c.real("alpha", 1e-4) / static_cast<double>(size)), c.real("bias", 1));
  return b.cast(b.mul(x, b.map(Fn::pow, base, -c.real("beta", 0.75))), c.input(0).dtype());
}

/// An experimental operator that ONNX has dropped, and that converters from Core ML and Caffe wrote.
Value image_scaler(Context& c) {
  Builder& b = c.b;
  const Value x = widened(b, c.input(0, 4));
  Value y = b.mul(x, c.real("scale", 1));
  if (const std::vector<double> bias = c.reals("bias"); !bias.empty()) {
    const Value shifts = b.constant(Tensor::from_doubles(x.dtype(), {std::ssize(bias)}, bias));
    require_shape(shifts, {x.dim(1)}, "the bias");
    y = b.add(y, placed(b, shifts, 1, 4));
  }
  return b.cast(y, c.input(0).dtype());
}

}  // namespace

void add_normalization(OperatorTable& table) {
  table.add("ImageScaler", image_scaler);
  table.add("Softmax", along_axis<softmax>);
  table.add("LogSoftmax", along_axis<log_softmax>);
  table.add("Hardmax", along_axis<hardmax>);
  table.add("BatchNormalization", batch_normalization);
  table.add("InstanceNormalization", instance_normalization);
  table.add(
      "GroupNormalization",
      +[](Context& c) { return normalize_groups(c, c.input(0), c.positive("num_groups")); });
  table.add("LayerNormalization", layer_normalization<true>);
  table.add("RMSNormalization", layer_normalization<false>);
  table.add("MeanVarianceNormalization", mean_variance_normalization);
  table.add("LpNormalization", lp_normalization);
  table.add("LRN", local_response_normalization);

  // ONNX Runtime puts this one in the default domain.
  table.add("SimplifiedLayerNormalization", layer_normalization<false>);
  table.add("com.microsoft.SimplifiedLayerNormalization", layer_normalization<false>);
  table.add("com.microsoft.SkipLayerNormalization", skip_layer_normalization<true>);
  table.add("com.microsoft.SkipSimplifiedLayerNormalization", skip_layer_normalization<false>);
  table.add("com.microsoft.EmbedLayerNormalization", embed_layer_normalization<false>);
  table.add("com.microsoft.QEmbedLayerNormalization", embed_layer_normalization<true>);
  table.add("com.microsoft.SkipGroupNorm", group_norm_with_activation);
  table.add("com.microsoft.GatedRMSNorm", gated_rms_norm);
  table.add("com.microsoft.BiasSoftmax", bias_softmax);
  table.add("com.microsoft.GroupNorm", group_norm_with_activation);
}

}  // namespace ingot::lowering
