// The quantized operators. Integer GEMMs and convolutions multiply the raw codes into int32, and correct for
// zero points afterwards with sums over K. The other QLinear operators become QDQ: dequantize, compute in
// floats, quantize.
#include "lower/layers/quantization.h"

#include "ir/padding.h"
#include "lower/idioms.h"
#include "lower/layers/window.h"
#include "lower/math/activations.h"

namespace ingot::lowering {
namespace {

Value as_node_spreads(Context& c, Value parameter, Value x) {
  return spread_over(c.b, parameter, x, c.integer("axis", 1), c.integer("block_size", 0));
}

/// Input `number`, or else zero.
Value zero_point(Context& c, int number, DType type) {
  if (!c.has_input(number)) return c.b.scalar(type, 0);
  INGOT_REQUIRE(c.input(number).dtype() == type, "the zero point must be {}, not {}", type,
                c.input(number).type());
  return c.input(number);
}

template <DType usual>
Value quantize_linear(Context& c) {
  Builder& b = c.b;
  const Value x = c.input(0);
  const Value scale = c.input(1);
  const DType to = c.dtype("output_dtype", c.has_input(2) ? c.input(2).dtype() : usual);
  const bool is_real = is_float(scale.dtype()) && is_arithmetic(scale.dtype());
  const DType precision = c.dtype("precision", is_real ? scale.dtype() : DType::f32);
  return b.emit(op::Quantize{!is_float(to) || c.flag("saturate", true)},
                {b.cast(x, precision), as_node_spreads(c, b.cast(scale, precision), x),
                 as_node_spreads(c, zero_point(c, 2, to), x)});
}

Value dequantize_linear(Context& c) {
  Builder& b = c.b;
  const Value x = c.input(0);
  Value scale = c.input(1);
  // TensorRT's microscaling operator may have its exponents as plain bytes.
  if (c.node.op_type == "TRT_MXFP8DequantizeLinear" && scale.dtype() == DType::u8)
    scale = b.emit(op::Bitcast{DType::f8e8m0}, {scale});
  const DType to = c.dtype("output_dtype", is_arithmetic(scale.dtype()) ? scale.dtype() : DType::f32);
  if (scale.dtype() != to) scale = b.cast(scale, wide_type(to));
  return b.cast(b.emit(op::Dequantize{},
                       {x, as_node_spreads(c, scale, x), as_node_spreads(c, zero_point(c, 2, x.dtype()), x)}),
                to);
}

void dynamic_quantize_linear(Context& c) {
  const Quantized result = quantized_dynamically(c.b, c.input(0));
  c.set_output(0, result.values);
  c.set_output(1, result.scale);
  c.set_output(2, result.zero);
}

/// A left operand's scale or zero point, which may be a vector with an entry for each row.
Value for_rows(Builder& b, Value parameter) {
  if (parameter.type().elements() == 1) return b.reshape(parameter, {});
  return parameter.rank() == 1 ? insert_axis(b, parameter, 1) : parameter;
}

/// Makes constant uint8 weights and their zero points int8, 128 lower, which processors multiply faster.
void make_signed(Builder& b, Value& w, Value& zero) {
  if (w.dtype() != DType::u8 || !w.node->is_constant) return;
  for (Value* x : {&w, &zero}) *x = b.emit(op::Bitcast{DType::i8}, {b.map(Fn::bit_xor, *x, 128)});
}

/// (a - za)(w - zw) = aw - za sum(w) - zw sum(a - za), which keeps the product itself in 8 bits.
Value integer_product(Builder& b, Value a, Value a_zero, Value w, Value w_zero) {
  INGOT_REQUIRE(a.rank() > 0 && w.rank() > 0, "cannot multiply {} by {} as matrices", a.type(), w.type());
  if (a.rank() == 1 || w.rank() == 1) {
    const bool is_row = a.rank() == 1;
    const Value y = is_row ? integer_product(b, insert_axis(b, a, 0), a_zero, w, w_zero)
                           : integer_product(b, a, a_zero, insert_axis(b, w, 1), w_zero);
    return drop_axes(b, y, {y.rank() - (is_row && w.rank() > 1 ? 2 : 1)});
  }
  const auto wide = [&](Value x) { return b.cast(x, DType::i32); };
  make_signed(b, w, w_zero);
  Value y = b.matmul(a, w, DType::i32);
  const Shape shape = y.shape();
  const Value row_zero = wide(for_rows(b, a_zero));
  if (uniform_value(a_zero) != 0)
    y = b.sub(y, b.mul(row_zero, b.reduce(Combine::sum, wide(w), {w.rank() - 2})));
  if (uniform_value(w_zero) != 0) {
    y = b.sub(y, b.mul(wide(w_zero), b.reduce(Combine::sum, b.sub(wide(a), row_zero), {a.rank() - 1})));
  }
  require_shape(y, shape, "the product, with its zero points,");
  return y;
}

Value matmul_integer(Context& c) {
  const Value a = c.input(0);
  const Value w = c.input(1);
  return integer_product(c.b, a, zero_point(c, 2, a.dtype()), w, zero_point(c, 3, w.dtype()));
}

Value linear_matmul(Context& c) {
  Builder& b = c.b;
  const Quantized a = quantized_input(c, 0, 1, 2);
  const Quantized w = quantized_input(c, 3, 4, 5);
  const auto real = [&](const Quantized& q, Value scale, Value zero) {
    return b.mul(b.sub(widened(b, q.values), widened(b, zero)), widened(b, scale));
  };
  const Value y = is_float(a.values.dtype()) || is_float(w.values.dtype())
                      ? b.matmul(real(a, for_rows(b, a.scale), for_rows(b, a.zero)), real(w, w.scale, w.zero))
                      : real_product(b, a, w);
  return quantized(b, y, for_rows(b, c.input(6)), for_rows(b, c.input(7)));
}

Value with_float_bias(Context& c, Value y, int bias, DType type) {
  return c.b.cast(c.has_input(bias) ? c.b.add(y, widened(c.b, c.input(bias))) : y, type);
}

Value matmul_integer_to_float(Context& c) {
  return with_float_bias(c, real_product(c.b, quantized_input(c, 0, 2, 4), quantized_input(c, 1, 3, 5)), 6,
                         c.input(2).dtype());
}

Value dynamic_quantize_matmul(Context& c) {
  return with_float_bias(
      c, real_product(c.b, quantized_dynamically(c.b, c.input(0)), quantized_input(c, 1, 2, 3)), 4,
      DType::f32);
}

/// As for matrices. Padding stands for the zero point, so it is written out.
Value integer_convolution(Context& c, Value x, Value x_zero, Value w, Value w_zero) {
  Builder& b = c.b;
  op::Conv conv = convolution_of(c, x, w, DType::i32);
  const auto wide = [&](Value value) { return b.cast(value, DType::i32); };
  const bool is_centered = uniform_value(x_zero) == 0;
  make_signed(b, w, w_zero);
  x_zero = b.reshape(x_zero, {});
  if (!is_centered) x = with_explicit_padding(b, x, conv.window, x_zero);
  Value y = b.emit(conv, {x, w});
  if (!is_centered) {
    const Value totals = flattened(b, b.reduce(Combine::sum, wide(w), axis_range(1, w.rank())));
    y = b.sub(y, placed(b, b.mul(totals, wide(x_zero)), 1, y.rank()));
  }
  if (uniform_value(w_zero) == 0) return y;
  const Value groups = replace_axes(b, b.sub(wide(x), wide(x_zero)), 1, 2, {conv.groups, w.dim(1)});
  const Value totals =
      b.emit(op::Pool{Combine::sum, conv.window}, {drop_axes(b, b.reduce(Combine::sum, groups, {2}), {2})});
  const Value per_channel = repeat_each(b, totals, 1, floor_div(w.dim(0), conv.groups));
  return b.sub(y, b.mul(per_channel, spread_over(b, wide(w_zero), y, 1, 0)));
}

Value conv_integer(Context& c) {
  const Value x = c.input(0);
  const Value w = c.input(1);
  return integer_convolution(c, x, zero_point(c, 2, x.dtype()), w, zero_point(c, 3, w.dtype()));
}

Value linear_convolution(Context& c) {
  Builder& b = c.b;
  const Quantized x = quantized_input(c, 0, 1, 2);
  const Quantized w = quantized_input(c, 3, 4, 5);
  require_rank_from(x.values, 3);
  const int channel_axis = c.flag("channels_last") ? -1 : 1;
  const Value products =
      integer_convolution(c, b.move_axis(x.values, channel_axis, 1), x.zero, w.values, w.zero);
  const Value sums = with_bias(b, products, c.optional_input(8), 1);
  const Value scale = spread_over(b, b.mul(c.scalar_input(1), w.scale), sums, 1, 0);
  const Value y = b.mul(b.cast(sums, scale.dtype()), scale);
  return b.move_axis(quantized(b, y, c.scalar_input(6), c.scalar_input(7)), 1, channel_axis);
}

// The QLinear operators of com.microsoft have each tensor followed by its scale and zero point.

Value dequantized_input(Context& c, int first) {
  const Quantized q = quantized_input(c, first, first + 1, first + 2);
  return dequantized(c.b, {q.values, c.b.reshape(q.scale, {}), c.b.reshape(q.zero, {})});
}

Value quantized_output(Context& c, Value y, int scale, DType type) {
  return quantized(c.b, y, c.scalar_input(scale), c.b.reshape(zero_point(c, scale + 1, type), {}));
}

template <Fn fn>
Value linear_binary(Context& c) {
  const Value first = dequantized_input(c, 0);
  return quantized_output(c, c.b.map(fn, first, dequantized_input(c, 3)), 6, c.input(0).dtype());
}

template <Value (*formula)(Context&, Value)>
Value linear_unary(Context& c) {
  const int channel_axis = c.flag("channels_last") ? -1 : 1;
  Value x = dequantized_input(c, 0);
  if (channel_axis != 1) x = c.b.move_axis(x, channel_axis, 1);
  Value y = formula(c, x);
  if (channel_axis != 1) y = c.b.move_axis(y, 1, channel_axis);
  return quantized_output(c, y, 3, c.input(0).dtype());
}

Value sigmoid_formula(Context& c, Value x) { return c.b.map(Fn::sigmoid, x); }
Value leaky_relu_formula(Context& c, Value x) { return leaky_relu(c.b, x, c.real("alpha", 0.01)); }
Value average_pool_formula(Context& c, Value x) { return average_pool(c, x); }
Value global_average_formula(Context& c, Value x) { return mean(c.b, x, axis_range(2, x.rank())); }

Value linear_concat(Context& c) {
  std::vector<Value> parts = {dequantized_input(c, 2)};
  for (int first = 5; first < c.input_count(); first += 3) parts.push_back(dequantized_input(c, first));
  const int axis = c.axis("axis", std::nullopt, parts[0].rank());
  return quantized_output(c, c.b.concat(std::move(parts), axis), 0, c.input(2).dtype());
}

Value linear_gemm(Context& c) {
  Builder& b = c.b;
  const auto matrix = [&](int first, const char* flag) {
    Quantized q = quantized_input(c, first, first + 1, first + 2);
    q.values = c.flag(flag) ? transposed(b, c.input(first, 2)) : c.input(first, 2);
    return q;
  };
  const Quantized a = matrix(0, "transA");
  const Quantized w = matrix(3, "transB");
  Value sums = integer_product(b, a.values, a.zero, w.values, w.zero);
  if (c.has_input(6)) sums = b.add(sums, b.broadcast(c.input(6), sums.shape()));
  const Value scale = scaled(b, b.mul(c.scalar_input(1), w.scale), c.real("alpha", 1));
  const Value y = b.mul(b.cast(sums, DType::f32), spread_over(b, scale, sums, 1, 0));
  return c.has_input(7) ? quantized_output(c, y, 7, c.has_input(8) ? c.input(8).dtype() : a.values.dtype())
                        : y;
}

/// The attribute `opset` says which Softmax it was. Before 13, the axis and all after it count as one.
Value softmax_formula(Context& c, Value x) {
  const int axis = c.axis("axis", -1, x.rank());
  const Value rows = c.integer("opset") >= 13 ? x : merge_axes(c.b, x, axis, x.rank());
  return c.b.reshape(c.b.emit(op::Softmax{axis}, {rows}), x.shape());
}

Value linear_where(Context& c) {
  const Value first = dequantized_input(c, 1);
  return quantized_output(c, c.b.select(c.input(0), first, dequantized_input(c, 4)), 7, c.input(1).dtype());
}

}  // namespace

Value spread_over(Builder& b, Value parameter, Value x, std::int64_t given_axis, std::int64_t block) {
  if (parameter.type().elements() == 1) return b.broadcast(b.reshape(parameter, {}), x.shape());
  const int axis = normalized_axis(x.rank() == 1 ? 0 : given_axis, x.rank());
  if (block == 0) {
    require_shape(parameter, {x.dim(axis)}, "a scale or zero point along an axis");
    return b.broadcast(placed(b, parameter, axis, x.rank()), x.shape());
  }
  INGOT_REQUIRE(block > 0, "the block size is {}", block);
  Shape blocks = x.shape();
  blocks[axis] = ceil_div(x.dim(axis), block);
  require_shape(parameter, blocks, "a scale or zero point for blocks");
  return b.slice(repeat_each(b, parameter, axis, block), axis, 0, x.dim(axis));
}

Value quantized(Builder& b, Value x, Value scale, Value zero) {
  return b.emit(op::Quantize{},
                {x, b.broadcast(b.cast(scale, x.dtype()), x.shape()), b.broadcast(zero, x.shape())});
}

Value dequantized(Builder& b, const Quantized& q) {
  const Shape& shape = q.values.shape();
  return b.emit(op::Dequantize{}, {q.values, b.broadcast(q.scale, shape), b.broadcast(q.zero, shape)});
}

Quantized quantized_dynamically(Builder& b, Value x, int kept_axes) {
  const auto extreme = [&](Combine combine) {
    const Value extremes = b.reduce(combine, x, axis_range(kept_axes, x.rank()));
    return kept_axes == 0 ? b.reshape(extremes, {}) : extremes;
  };
  const Value low = b.min(extreme(Combine::min), 0);
  const Value span = b.sub(b.max(extreme(Combine::max), 0), low);
  const Value scale = masked(b, b.less(0, span), b.div(span, 255), 1);
  const Value zero = quantized(b, b.map(Fn::neg, low), scale, b.scalar(DType::u8, 0));
  return {quantized(b, x, scale, zero), scale, zero};
}

Value real_product(Builder& b, const Quantized& a, const Quantized& w) {
  const Value sums = b.cast(integer_product(b, a.values, a.zero, w.values, w.zero), DType::f32);
  const Value scale = b.mul(for_rows(b, b.cast(a.scale, DType::f32)), b.cast(w.scale, DType::f32));
  return b.mul(sums, scale.type().elements() == 1 ? b.reshape(scale, {}) : b.broadcast(scale, sums.shape()));
}

Quantized quantized_input(Context& c, int values, int scale, int zero) {
  return {c.input(values), c.input(scale), zero_point(c, zero, c.input(values).dtype())};
}

void add_quantization(OperatorTable& table) {
  table.add("QuantizeLinear", quantize_linear<DType::u8>);
  table.add("DequantizeLinear", dequantize_linear);
  table.add("DynamicQuantizeLinear", dynamic_quantize_linear);
  table.add("MatMulInteger", matmul_integer);
  table.add("ConvInteger", conv_integer);
  table.add("QLinearMatMul", linear_matmul);
  table.add("QLinearConv", linear_convolution);

  table.add("com.microsoft.QuantizeLinear", quantize_linear<DType::u8>);
  table.add("com.microsoft.DequantizeLinear", dequantize_linear);
  table.add("com.microsoft.MatMulIntegerToFloat", matmul_integer_to_float);
  table.add("com.microsoft.DynamicQuantizeMatMul", dynamic_quantize_matmul);
  table.add("com.microsoft.QLinearAdd", linear_binary<Fn::add>);
  table.add("com.microsoft.QLinearMul", linear_binary<Fn::mul>);
  table.add("com.microsoft.QLinearSigmoid", linear_unary<sigmoid_formula>);
  table.add("com.microsoft.QLinearLeakyRelu", linear_unary<leaky_relu_formula>);
  table.add("com.microsoft.QLinearAveragePool", linear_unary<average_pool_formula>);
  table.add("com.microsoft.QLinearGlobalAveragePool", linear_unary<global_average_formula>);
  table.add("com.microsoft.QLinearConcat", linear_concat);
  table.add("com.microsoft.QLinearConv", linear_convolution);
  table.add("com.microsoft.QLinearSoftmax", linear_unary<softmax_formula>);
  table.add("com.microsoft.QLinearWhere", linear_where);
  table.add("com.microsoft.QGemm", linear_gemm);
  table.add("trt.TRT_FP8QuantizeLinear", quantize_linear<DType::f8e4m3fn>);
  table.add("trt.TRT_FP8DequantizeLinear", dequantize_linear);
  table.add("trt.TRT_MXFP8DequantizeLinear", dequantize_linear);
}

}  // namespace ingot::lowering
