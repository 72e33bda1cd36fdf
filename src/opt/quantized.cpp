// QDQ propagation and fusion. Dequantize sinks and Quantize rises through views, concats and max pools, until
// they cancel or reach a GEMM or a convolution. That then multiplies the 8-bit codes, and its scales and
// zero-point corrections become ordinary elementwise nodes, which epilogue fusion picks up.
#include <algorithm>
#include <array>
#include <cmath>

#include "base/parallel.h"
#include "ir/matmul.h"
#include "ir/padding.h"
#include "opt/match.h"
#include "opt/rules.h"

namespace ingot::opt {
namespace {

bool is_byte_integer(DType type) { return type == DType::i8 || type == DType::u8; }
bool is_fp8_tensor_cores(DType type) { return type == DType::f8e4m3fn || type == DType::f8e5m2; }
bool has_fnuz_form(DType type) {
  return type == DType::f8e4m3fn || type == DType::f8e4m3fnuz || type == DType::f8e5m2fnuz;
}

/// The one positive scale and the one zero point of a Quantize or a Dequantize.
struct Encoding {
  DType real;
  DType stored;
  double scale;
  double zero;
  bool operator==(const Encoding&) const = default;
};

std::optional<Encoding> encoding_of(Value value) {
  if (!value.as<op::Quantize>() && !value.as<op::Dequantize>()) return std::nullopt;
  const std::optional<double> scale = scalar_of(value.input(1));
  const std::optional<double> zero = scalar_of(value.input(2));
  if (!scale || !zero || !std::isnormal(*scale) || *scale < 0) return std::nullopt;
  return Encoding{value.input(1).dtype(), value.input(2).dtype(), *scale, *zero};
}

std::optional<Encoding> dequantized(Value value) {
  return value.as<op::Dequantize>() ? encoding_of(value) : std::nullopt;
}
std::optional<Encoding> quantized(Value value) {
  return value.as<op::Quantize>() ? encoding_of(value) : std::nullopt;
}

/// The Quantize or Dequantize `like`, of another value.
Value encoded_like(Builder& b, Value like, Value x) {
  const auto spread = [&](int operand) {
    return b.broadcast(b.reshape(unbroadcast(like.input(operand)), {}), x.shape());
  };
  return b.emit(like.node->op, {x, spread(1), spread(2)});
}

// move(dequantize(q)) == dequantize(move(q)), for a view, a concat or a maximum
Replacement dequantize_late(Builder& b, Value value) {
  const auto* pool = value.as<op::Pool>();
  const bool is_maximum = pool != nullptr && pool->combine == Combine::max;
  if (!is_maximum && !value.as<op::Concat>() && (!is_view(value.node->op) || value.as<op::Broadcast>()))
    return std::nullopt;
  const Value first = value.input(0);
  const std::optional<Encoding> encoding = dequantized(first);
  if (!encoding || (is_maximum && !is_byte_integer(encoding->stored))) return std::nullopt;
  std::vector<Value> operands;
  for (const Value& input : value.node->inputs) {
    if (dequantized(input) != encoding) return std::nullopt;
    operands.push_back(input.input(0));
  }
  return encoded_like(b, first, b.emit(value.node->op, std::move(operands)));
}

// transpose(dequantize(q, s, z)) == dequantize(transpose(q), transpose(s), transpose(z)), for weights
Replacement transpose_quantized_weights(Builder& b, Value value) {
  if (!value.as<op::Transpose>() || !value.input(0).as<op::Dequantize>() || !value.node->is_constant)
    return std::nullopt;
  std::vector<Value> operands = value.input(0).node->inputs;
  for (Value& operand : operands)
    operand = b.broadcast(b.emit(value.node->op, {unbroadcast(operand)}), value.shape());
  return b.emit(op::Dequantize{}, std::move(operands));
}

// quantize(dequantize(q)) == q, with one encoding
Replacement cancel_round_trip(Builder&, Value value) {
  const std::optional<Encoding> encoding = quantized(value);
  if (!encoding || dequantized(value.input(0)) != encoding) return std::nullopt;
  // A narrower float between them would round, and an infinity would saturate.
  const bool is_exact =
      bits_of(encoding->real) >= 32 &&
      (is_byte_integer(encoding->stored) || (encoding->stored == DType::f8e4m3fn && encoding->zero == 0));
  return is_exact ? Replacement(value.input(0).input(0)) : std::nullopt;
}

// quantize(max(x, 0)) == quantize(x), where zero is the lowest code
Replacement rectify_by_saturating(Builder& b, Value value) {
  const std::optional<Encoding> encoding = quantized(value);
  if (!encoding || !is_byte_integer(encoding->stored) ||
      encoding->zero != (encoding->stored == DType::u8 ? 0 : -128))
    return std::nullopt;
  const Value x = value.input(0);
  if (!x.is(Fn::max) || !has_one_use(x) || scalar_of(x.input(1)) != 0) return std::nullopt;
  return encoded_like(b, value, x.input(0));
}

// quantize(move(x)) == move(quantize(x)), so that it fuses into what makes x
Replacement quantize_early(Builder& b, Value value) {
  if (!quantized(value)) return std::nullopt;
  const Value moved = value.input(0);
  const auto* pool = moved.as<op::Pool>();
  const bool is_maximum = pool != nullptr && pool->combine == Combine::max &&
                          is_byte_integer(value.dtype()) && has_one_use(moved.input(0));
  const bool moves =
      moved.as<op::Reshape>() || moved.as<op::Transpose>() || moved.as<op::Concat>() || is_maximum;
  if (!moves || !has_one_use(moved)) return std::nullopt;
  std::vector<Value> operands = moved.node->inputs;
  for (Value& operand : operands) operand = encoded_like(b, value, operand);
  return b.emit(moved.node->op, std::move(operands));
}

int channel_axis(Value product) { return product.as<op::Conv>() ? 1 : product.rank() - 1; }

/// The right operand of a product, with a scale and a zero point for each of the product's channels.
struct Weights {
  Value codes;
  int axis;
  std::vector<double> scales;
  std::vector<double> zeros;
};

std::optional<Weights> quantized_weights(Value product) {
  const Value weights = product.input(1);
  const int axis = product.as<op::Conv>() ? 0 : weights.rank() - 1;
  if (!weights.as<op::Dequantize>() || !weights.dim(axis).is_constant()) return std::nullopt;
  auto scales = channel_values(weights.input(1), axis);
  auto zeros = channel_values(weights.input(2), axis);
  if (!scales || !zeros) return std::nullopt;
  return Weights{weights.input(0), axis, std::move(*scales), std::move(*zeros)};
}

bool are_zeros(const std::vector<double>& values) {
  return std::ranges::all_of(values, [](double value) { return value == 0; });
}

/// Turns constant integer weights into int8 whose zero points are 0, or else as near to that as keeps them in
/// range. Returns the sum of each channel's weights, less their zero point.
std::vector<double> center(Builder& b, Weights& weights) {
  const Tensor source = constant_of(weights.codes)->read();
  std::vector<int> order = {weights.axis, 1 - weights.axis};
  for (int axis = 2; axis < source.rank(); ++axis) order.push_back(axis);
  const Tensor by_channel = source.transposed(order).dense();
  const Tensor centered = Tensor::empty(DType::i8, by_channel.shape());
  const std::int64_t k = by_channel.elements() / by_channel.shape()[0];
  std::vector<double> sums(weights.zeros.size());
  parallel_for(std::ssize(sums), 16, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t channel = begin; channel < end; ++channel) {
      const std::vector<std::int64_t> codes = by_channel.strided({k}, {1}, channel * k).to_integers();
      const auto [low, high] = std::ranges::minmax(codes);
      const auto zero = static_cast<std::int64_t>(weights.zeros[channel]);
      const std::int64_t shift = std::clamp(zero, high - 127, low + 128);
      std::int8_t* row = centered.data_as<std::int8_t>() + channel * k;
      for (const std::int64_t code : codes) {
        *row++ = static_cast<std::int8_t>(code - shift);
        sums[channel] += static_cast<double>(code - zero);
      }
      weights.zeros[channel] = static_cast<double>(zero - shift);
    }
  });
  weights.codes = b.constant(centered.transposed(order));
  return sums;
}

/// For each result of the product, the sum of the left operand's codes that it reads.
Value sums_of_inputs(Builder& b, const Op& op, Value x, const Weights& weights, const Shape& shape) {
  const auto* conv = std::get_if<op::Conv>(&op);
  Shape ones = weights.codes.shape();
  ones[weights.axis] = conv != nullptr ? conv->groups : 1;
  const Value sums =
      b.emit(op, {x, b.constant(Tensor::from_doubles(DType::i8, samples(ones),
                                                     std::vector<double>(product(ones).sample(), 1)))});
  if (conv == nullptr) return b.broadcast(sums, shape);
  Shape grouped = sums.shape();
  grouped.insert(grouped.begin() + 2, 1);
  const Value one_each = b.reshape(sums, grouped);
  grouped[2] = floor_div(shape[1], conv->groups);
  return b.reshape(b.broadcast(one_each, grouped), shape);
}

/// Exactly half of f8e4m3fn values, as f8e4m3fnuz. The codes are the same but for NaN and minus zero.
Value halved_as_fnuz(Builder& b, Value x) {
  constexpr std::uint8_t sign = 0x80;
  constexpr std::uint8_t magnitude = 0x7f;
  if (const Weight* constant = constant_of(x)) {
    const Tensor source = constant->read().dense();
    const Tensor halved = Tensor::empty(DType::f8e4m3fnuz, source.shape());
    std::transform(source.data_as<std::uint8_t>(), source.data_as<std::uint8_t>() + source.elements(),
                   halved.data_as<std::uint8_t>(), [](std::uint8_t code) {
                     return code == sign ? 0 : (code & magnitude) == magnitude ? sign : code;
                   });
    return b.constant(halved);
  }
  const Value code = b.emit(op::Bitcast{DType::u8}, {x});
  const Value is_nan = b.equal(b.map(Fn::bit_and, code, double{magnitude}), double{magnitude});
  const Value number = b.select(b.equal(code, double{sign}), b.scalar(DType::u8, 0), code);
  return b.emit(op::Bitcast{DType::f8e4m3fnuz}, {b.select(is_nan, b.scalar(DType::u8, sign), number)});
}

// product(s (x - z), t (w - u)) == s t (product(x, w) - u sum(x) - z sum(w - u))
Replacement product_of_codes(Builder& b, Value value, bool (*takes)(DType)) {
  if (!value.as<op::MatMul>() && !value.as<op::Conv>()) return std::nullopt;
  const std::optional<Encoding> input = dequantized(value.input(0));
  std::optional<Weights> weights = input && takes(input->stored) ? quantized_weights(value) : std::nullopt;
  if (!weights || !takes(weights->codes.dtype()) || value.dtype() == DType::f64) return std::nullopt;

  Op op = value.node->op;
  auto* conv = std::get_if<op::Conv>(&op);
  const bool integers = is_integer(input->stored);
  // So many products of 255 by 128 still fit in int32.
  constexpr std::int64_t most_terms = 65000;
  const Dim terms =
      conv != nullptr ? product(std::span(weights->codes.shape()).subspan(1)) : value.input(0).dim(-1);
  const bool has_zero_points = input->zero != 0 || !are_zeros(weights->zeros);
  const bool can_center = integers && constant_of(weights->codes) &&
                          (conv != nullptr ? !conv->transposed : weights->codes.rank() == 2);
  if (has_zero_points && !can_center) return std::nullopt;
  if (integers
          ? !decide_less(terms * (weights->codes.dtype() == DType::i8 && are_zeros(weights->zeros) ? 1 : 2),
                         most_terms)
          : input->stored != weights->codes.dtype())
    return std::nullopt;

  result_type(op) = integers ? DType::i32 : DType::f32;
  Value x = value.input(0).input(0);
  if (conv != nullptr && input->zero != 0)
    x = with_explicit_padding(b, x, conv->window, b.scalar(x.dtype(), input->zero));
  std::vector<double> shifts(weights->scales.size());
  if (has_zero_points || (can_center && weights->codes.dtype() == DType::u8)) shifts = center(b, *weights);
  if (takes == has_fnuz_form && x.dtype() == DType::f8e4m3fn) {
    x = halved_as_fnuz(b, x);
    weights->codes = halved_as_fnuz(b, weights->codes);
    for (double& scale : weights->scales) scale *= 4;
  }
  const int axis = channel_axis(value);
  Value sums = b.emit(op, {x, weights->codes});
  if (!are_zeros(weights->zeros)) {
    sums = b.sub(sums, b.mul(sums_of_inputs(b, op, x, *weights, sums.shape()),
                             channel_constant(b, weights->zeros, sums.type(), axis)));
  }
  if (input->zero != 0) {
    for (double& shift : shifts) shift *= input->zero;
    sums = b.sub(sums, channel_constant(b, shifts, sums.type(), axis));
  }
  for (double& scale : weights->scales) scale *= input->scale;
  const Value real = b.cast(sums, DType::f32);
  return b.cast(b.mul(real, channel_constant(b, weights->scales, real.type(), axis)), value.dtype());
}

Replacement product_of_integers(Builder& b, Value value) {
  return product_of_codes(b, value, is_byte_integer);
}
Replacement product_of_fp8(Builder& b, Value value) {
  return product_of_codes(b, value, is_fp8_tensor_cores);
}
Replacement product_of_fnuz(Builder& b, Value value) { return product_of_codes(b, value, has_fnuz_form); }

/// A product of two activations may be half of an attention, which has yet to be recognised.
template <auto rule>
Replacement by_constant_weights(Builder& b, Value value) {
  return value.as<op::MatMul>() && !value.input(1).node->is_constant ? std::nullopt : rule(b, value);
}

// attention(r q, s k, t v) == t attention(q, k, v), with its scale times r s
Replacement attention_of_codes(Builder& b, Value value) {
  if (!value.as<op::Attention>()) return std::nullopt;
  std::vector<Value> operands = value.node->inputs;
  double scales[3];
  for (int i = 0; i < 3; ++i) {
    const std::optional<Encoding> encoding = dequantized(operands[i]);
    if (!encoding || encoding->stored != DType::f8e4m3fn || encoding->zero != 0 ||
        encoding->real == DType::f64)
      return std::nullopt;
    scales[i] = encoding->scale;
    operands[i] = operands[i].input(0);
  }
  for (Value& extra : std::span(operands).subspan(3)) {
    if (is_float(extra.dtype())) extra = b.broadcast(b.cast(unbroadcast(extra), DType::f32), extra.shape());
  }
  op::Attention attention = *value.as<op::Attention>();
  attention.scale *= scales[0] * scales[1];
  return b.cast(b.mul(b.emit(attention, std::move(operands)), scales[2]), value.dtype());
}

// pad(quantize(x), zero) == quantize(pad(x, 0)), so that an input is padded and quantized in one pass
Replacement pad_before_quantizing(Builder& b, Value value) {
  if (!value.as<op::Pad>() || !has_one_use(value.input(0))) return std::nullopt;
  const Value codes = value.input(0);
  const std::optional<Encoding> encoding = quantized(codes);
  if (!encoding || scalar_of(value.input(1)) != encoding->zero ||
      !view_chain(codes.input(0)).source.as<op::Input>())
    return std::nullopt;
  return encoded_like(b, codes, b.emit(value.node->op, {codes.input(0), b.scalar(encoding->real, 0)}));
}

/// Whether the model fixes the value to its last bit, as it does not after a long sum or an activation.
bool is_exactly_known(Value value, int depth = 6) {
  value = view_chain(value).source;
  if (value.node->inputs.empty() || value.as<op::Dequantize>()) return true;
  const auto* elementwise = value.as<op::Elementwise>();
  const bool is_approximate =
      elementwise != nullptr && elementwise->fn >= Fn::rsqrt && elementwise->fn <= Fn::gelu_tanh;
  const bool is_exact =
      !is_approximate && (elementwise != nullptr || value.as<op::Cast>() || value.as<op::Pad>());
  return is_exact && depth > 0 && std::ranges::all_of(value.node->inputs, [&](Value input) {
           return is_exactly_known(input, depth - 1);
         });
}

// quantize(x, s) == quantize(x * (1 / s), 1), but for a value within rounding of a tie
template <bool of_exact_values>
Replacement quantize_by_multiplying(Builder& b, Value value) {
  const std::optional<Encoding> encoding = quantized(value);
  if (!encoding || encoding->scale == 1 || encoding->real != DType::f32 ||
      !std::isnormal(static_cast<float>(1 / encoding->scale))) {
    return std::nullopt;
  }
  if (!of_exact_values && !is_power_of_two(encoding->scale) && is_exactly_known(value.input(0)))
    return std::nullopt;
  Value steps = b.mul(value.input(0), 1 / encoding->scale);
  Value zero = value.input(2);
  // One FMA then does both. An odd zero point would change how an exact tie is rounded.
  if (encoding->zero != 0 && is_byte_integer(encoding->stored) && !is_exactly_known(value.input(0))) {
    steps = b.add(steps, encoding->zero);
    zero = b.full(encoding->stored, value.shape(), 0);
  }
  return b.emit(value.node->op, {steps, b.full(DType::f32, value.shape(), 1), zero});
}

// float(x - c) s + b == float(x) s + (b - c s), which spares an epilogue a zero point's subtraction
Replacement shift_by_bias(Builder& b, Value value) {
  if (!value.is(Fn::add) || value.dtype() != DType::f32 || !value.input(0).is(Fn::mul)) return std::nullopt;
  const Value scaled = value.input(0);
  const Value real = scaled.input(0);
  if (!real.as<op::Cast>() || !real.input(0).is(Fn::sub)) return std::nullopt;
  const Value shifted = real.input(0);
  const Value sums = shifted.input(0);
  if ((!sums.as<op::Conv>() && !sums.as<op::MatMul>()) || sums.dtype() != DType::i32 ||
      !std::ranges::all_of(std::array{scaled, real, shifted}, has_one_use))
    return std::nullopt;
  const int axis = channel_axis(sums);
  if (!sums.dim(axis).is_constant()) return std::nullopt;
  const auto shifts = channel_values(shifted.input(1), axis);
  const auto scales = channel_values(scaled.input(1), axis);
  auto biases = channel_values(value.input(1), axis);
  if (!shifts || !scales || !biases) return std::nullopt;
  for (std::size_t i = 0; i < biases->size(); ++i) (*biases)[i] -= (*shifts)[i] * (*scales)[i];
  if (!std::ranges::all_of(*biases, [](double bias) { return std::isfinite(static_cast<float>(bias)); }))
    return std::nullopt;
  return b.add(b.mul(b.cast(sums, DType::f32), scaled.input(1)),
               channel_constant(b, *biases, value.type(), axis));
}

}  // namespace

Rules quantized_rules(bool fp8_products, bool fp8_is_fnuz) {
  Rules rules = {cancel_round_trip,     dequantize_late, transpose_quantized_weights,
                 rectify_by_saturating, quantize_early,  product_of_integers};
  if (fp8_products)
    rules.push_back(fp8_is_fnuz ? by_constant_weights<product_of_fnuz> : by_constant_weights<product_of_fp8>);
  return rules;
}

Rules fp8_activation_rules(bool fp8_is_fnuz, bool in_attention) {
  Rules rules = {dequantize_late, fp8_is_fnuz ? product_of_fnuz : product_of_fp8};
  if (in_attention) rules.push_back(attention_of_codes);
  return rules;
}

Rules quantized_input_rules() { return {pad_before_quantizing}; }

Rules quick_quantize_rules(bool of_exact_values) {
  if (of_exact_values) return {quantize_by_multiplying<true>, shift_by_bias};
  return {quantize_by_multiplying<false>};
}

}  // namespace ingot::opt
