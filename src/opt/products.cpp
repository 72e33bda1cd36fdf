// Rules around GEMMs and convolutions. A per-channel scale and shift, which is all that a batch norm is at
// inference, folds into the weights and one bias. Casts and reshapes are taken from between a GEMM and its
// epilogue, and the sum of two 1x1 convolutions becomes one, concatenated along K.
#include <algorithm>
#include <cmath>

#include "ir/matmul.h"
#include "opt/match.h"
#include "opt/rules.h"
#include "weights/transforms.h"

namespace ingot::opt {
namespace {

bool is_product(Value value) { return is_matmul(value.node->op) || value.as<op::Conv>(); }

/// The axis of a product's result that its weights' columns or filters make.
int channel_axis(Value product) { return product.as<op::Conv>() ? 1 : product.rank() - 1; }

// cast(matmul(a, b)) == matmul(a, b) with that result type, for 16-bit floats and float32
Replacement cast_into_product(Builder& b, Value value) {
  const auto* cast = value.as<op::Cast>();
  if (cast == nullptr || cast->saturate || !is_product(value.input(0)) || !has_one_use(value.input(0))) {
    return std::nullopt;
  }
  const Value product = value.input(0);
  const DType operands = product.input(0).dtype();
  if ((operands != DType::f16 && operands != DType::bf16) ||
      (cast->to != operands && cast->to != DType::f32)) {
    return std::nullopt;
  }
  Op op = product.node->op;
  result_type(op) = cast->to;
  b.set_origin(product.node->origin);
  return b.emit(std::move(op), product.node->inputs);
}

// matmul(column, row) == column * row
Replacement outer_product(Builder& b, Value value) {
  if (!is_plain_matmul(*value.node) || value.input(0).dim(-1) != 1 ||
      value.input(0).dtype() != value.dtype()) {
    return std::nullopt;
  }
  return b.mul(value.input(0), value.input(1));
}

// reshape(matmul(reshape(x), w) + bias) == matmul(x, w) + bias: exporters flatten x's batch axes for Gemm
Replacement unflatten_matmul(Builder& b, Value value) {
  if (!value.as<op::Reshape>() || value.rank() < 2 || !has_one_use(value.input(0))) return std::nullopt;
  const Value result = value.input(0);
  const bool has_bias = result.is(Fn::add);
  const Value product = has_bias ? result.input(0) : result;
  if (!product.as<op::MatMul>() || !has_one_use(product) || product.input(1).rank() != 2 ||
      !product.input(0).as<op::Reshape>() || value.dim(-1) != product.dim(-1)) {
    return std::nullopt;
  }
  const Value x = product.input(0).input(0);
  Shape rows = value.shape();
  rows.back() = product.input(0).dim(-1);
  const Value bias = has_bias ? unbroadcast(result.input(1)) : Value();
  if (x.rank() < value.rank() || (has_bias && bias.type().elements() != bias.dim(-1))) return std::nullopt;
  b.set_origin(product.node->origin);
  std::vector<Value> operands = product.node->inputs;
  operands[0] = b.reshape(x, rows);
  const Value unflattened = b.emit(product.node->op, std::move(operands));
  return has_bias ? b.add(unflattened, b.reshape(bias, {bias.dim(-1)})) : unflattened;
}

/// product + bias, where nothing else reads either step.
struct Linear {
  Value product;
  /// Empty if there is none.
  std::vector<double> bias;
};

std::optional<Linear> as_linear(Value value) {
  const Value product = value.is(Fn::add) ? value.input(0) : value;
  if (!is_product(product) || !is_float(value.dtype()) || !has_one_use(value) || !has_one_use(product)) {
    return std::nullopt;
  }
  // Products this short transform coordinates, whose last bit may decide an integer.
  if (product.as<op::MatMul>() && is_at_most(product.input(0).dim(-1), longest_transform))
    return std::nullopt;
  if (product == value) return Linear{product, {}};
  const std::optional<std::vector<double>> bias = channel_values(value.input(1), channel_axis(product));
  return bias ? std::optional(Linear{product, *bias}) : std::nullopt;
}

/// Whether the numbers are finite, also as float16 if that is their type.
bool fit(const std::vector<double>& values, DType type) {
  const std::vector<double> stored = Tensor::from_doubles(type, {std::ssize(values)}, values).to_doubles();
  return std::ranges::all_of(stored, [](double value) { return std::isfinite(value); });
}

Value with_bias(Builder& b, Value product, const std::vector<double>& bias) {
  return bias.empty() ? product
                      : b.add(product, channel_constant(b, bias, product.type(), channel_axis(product)));
}

// (product + c) + d == product + (c + d); product - d == product + -d
Replacement merge_shifts(Builder& b, Value value) {
  std::optional<Linear> linear =
      value.is(Fn::add) || value.is(Fn::sub) ? as_linear(value.input(0)) : std::nullopt;
  if (!linear || (value.is(Fn::add) && linear->bias.empty())) return std::nullopt;
  const std::optional<std::vector<double>> shift =
      channel_values(value.input(1), channel_axis(linear->product));
  if (!shift) return std::nullopt;
  linear->bias.resize(shift->size());
  for (std::size_t i = 0; i < shift->size(); ++i)
    linear->bias[i] += value.is(Fn::add) ? (*shift)[i] : -(*shift)[i];
  return fit(linear->bias, value.dtype()) ? Replacement(with_bias(b, linear->product, linear->bias))
                                          : std::nullopt;
}

/// Such weights count, as a box filter's do, and give exact sums.
bool are_whole_numbers(const Weight& weights) {
  const auto is_whole = [](double weight) { return weight == std::floor(weight); };
  // Trained weights are turned down at their first row.
  const Weight row = weights.strided({weights.shape().back()}, {weights.strides().back()});
  return std::ranges::all_of(row.to_doubles(), is_whole) &&
         std::ranges::all_of(weights.to_doubles(), is_whole);
}

/// Whether a scaled copy of these weights would be as exact as they are, and take their place.
bool can_scale(Value weights, const std::vector<double>& factors) {
  constexpr std::int64_t most_bytes_duplicated = 1 << 16;
  // Small factors would push float16 weights into the subnormal range, now or when they are narrowed.
  constexpr double smallest_half_factor = 1.0 / 64;
  const Weight* tensor = constant_of(weights);
  if (tensor == nullptr || (!has_one_use(weights) && tensor->bytes() > most_bytes_duplicated)) return false;
  const bool shrinks =
      std::ranges::all_of(factors, [](double factor) { return std::fabs(factor) < smallest_half_factor; });
  return !shrinks && is_arithmetic(tensor->dtype()) && tensor->dtype() != DType::f64 &&
         (std::ranges::all_of(factors, is_power_of_two) || !are_whole_numbers(*tensor));
}

// (product(x, w) + c) * s == product(x, w * s) + c * s
Replacement scale_into_weights(Builder& b, Value value) {
  std::optional<Linear> linear =
      value.is(Fn::mul) || value.is(Fn::div) ? as_linear(value.input(0)) : std::nullopt;
  if (!linear || linear->product.node->inputs.size() > 2) return std::nullopt;
  const Value product = linear->product;
  const Value weights = product.input(1);
  std::optional<std::vector<double>> factors = channel_values(value.input(1), channel_axis(product));
  if (!factors) return std::nullopt;
  for (double& factor : *factors) factor = value.is(Fn::div) ? 1 / factor : factor;
  for (std::size_t i = 0; i < linear->bias.size(); ++i) linear->bias[i] *= (*factors)[i];
  if (!can_scale(weights, *factors) || !fit(linear->bias, value.dtype())) return std::nullopt;
  const std::optional<Weight> folded =
      scaled(*constant_of(weights), product.as<op::Conv>() ? 0 : weights.rank() - 1, *factors);
  if (!folded) return std::nullopt;
  b.set_origin(product.node->origin);
  return with_bias(b, b.emit(product.node->op, {product.input(0), b.constant(*folded)}), linear->bias);
}

/// Whether the product is a convolution of single pixels, whose filters are its own constants.
bool mixes_only_channels(Value product) {
  // Another count would misalign whatever is stored after it.
  constexpr std::int64_t vector_channels = 8;
  const auto* conv = product.as<op::Conv>();
  if (conv == nullptr || conv->transposed || conv->groups != 1) return false;
  const Value x = product.input(0);
  for (int axis = 2; axis < x.rank(); ++axis) {
    const WindowAxis& window = conv->window[axis - 2];
    if (window.size != 1 || window.pad != 0 || window.output != ceil_div(x.dim(axis), window.stride))
      return false;
  }
  const Value filters = product.input(1);
  return x.dtype() == product.dtype() && filters.as<op::Constant>() && has_one_use(filters) &&
         x.dim(1).sample() % vector_channels == 0;
}

/// The pixels that such a convolution reads.
Value pixels_read_by(Builder& b, Value conv) {
  Value x = conv.input(0);
  for (int axis = 2; axis < x.rank(); ++axis)
    x = b.slice(x, axis, 0, conv.dim(axis), conv.as<op::Conv>()->window[axis - 2].stride);
  return x;
}

// conv(x, v) + conv(y, w) == conv(concat(x, y), concat(v, w)). One result is spared its trip through memory,
// which pays even for copying both operands if they have no more channels together than it has.
Replacement join_summands(Builder& b, Value value) {
  if (!value.is(Fn::add)) return std::nullopt;
  const std::optional<Linear> first = as_linear(value.input(0));
  const std::optional<Linear> second = as_linear(value.input(1));
  if (!first || !second || !mixes_only_channels(first->product) || !mixes_only_channels(second->product))
    return std::nullopt;
  const Value v = first->product.input(1);
  const Value w = second->product.input(1);
  std::vector<double> bias = first->bias;
  bias.resize(std::max(bias.size(), second->bias.size()));
  for (std::size_t i = 0; i < second->bias.size(); ++i) bias[i] += second->bias[i];
  if (!is_at_most(v.dim(1) + w.dim(1), value.dim(1)) || !fit(bias, value.dtype())) return std::nullopt;

  op::Conv conv = *first->product.as<op::Conv>();
  for (WindowAxis& axis : conv.window) axis = {.output = axis.output};
  b.set_origin(first->product.node->origin);
  const Value pixels = b.concat({pixels_read_by(b, first->product), pixels_read_by(b, second->product)}, 1);
  return with_bias(b, b.emit(std::move(conv), {pixels, b.concat({v, w}, 1)}), bias);
}

// pixel_shuffle(conv(x, w)) == the same with w's filters sorted by their pixel. A pixel's channels are then
// adjacent before the shuffle too, so it moves whole vectors.
Replacement shuffle_whole_pixels(Builder& b, Value value) {
  constexpr std::int64_t vector_channels = 8;
  const auto* transpose = value.as<op::Transpose>();
  if (transpose == nullptr || transpose->permutation != std::vector{0, 1, 4, 2, 5, 3}) return std::nullopt;
  const Value split = value.input(0);
  const std::optional<Linear> linear =
      split.as<op::Reshape>() && has_one_use(split) ? as_linear(split.input(0)) : std::nullopt;
  const auto* conv = linear ? linear->product.as<op::Conv>() : nullptr;
  if (conv == nullptr || conv->groups != 1 || conv->window.size() != 2) return std::nullopt;
  const Value y = linear->product;
  const Value filters = y.input(1);
  if (!filters.as<op::Constant>() || !has_one_use(filters) || split.dim(0) != y.dim(0) ||
      split.dim(4) != y.dim(2) || split.dim(5) != y.dim(3) || !split.dim(1).is_constant() ||
      split.dim(1).sample() % vector_channels != 0) {
    return std::nullopt;
  }
  const std::int64_t channels = split.dim(1).sample();
  const std::int64_t pixels = y.dim(1).sample() / channels;
  std::vector<double> bias = linear->bias;
  for (std::int64_t i = 0; i < std::ssize(bias); ++i)
    bias[i % pixels * channels + i / pixels] = linear->bias[i];
  b.set_origin(y.node->origin);
  const Value by_channel =
      b.reshape(filters, {channels, pixels, filters.dim(1), filters.dim(2), filters.dim(3)});
  const Value sorted = b.emit(*conv, {y.input(0), b.reshape(b.move_axis(by_channel, 1, 0), filters.shape())});
  const Shape by_pixel = {y.dim(0), split.dim(2), split.dim(3), channels, y.dim(2), y.dim(3)};
  return b.transpose(b.reshape(with_bias(b, sorted, bias), by_pixel), {0, 3, 4, 1, 5, 2});
}

}  // namespace

Rules summand_rules() { return {join_summands, shuffle_whole_pixels}; }

Rules product_rules() { return {cast_into_product, outer_product, unflatten_matmul}; }

Rules affine_rules() { return {merge_shifts, scale_into_weights}; }

}  // namespace ingot::opt
