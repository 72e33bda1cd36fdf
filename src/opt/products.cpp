#include <algorithm>
#include <cmath>

#include "opt/match.h"
#include "opt/rules.h"
#include "opt/weights.h"

namespace ingot::opt {
namespace {

bool is_product(Value value) { return value.as<op::MatMul>() || value.as<op::Conv>(); }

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
  (product.as<op::Conv>() ? std::get<op::Conv>(op).result : std::get<op::MatMul>(op).result) = cast->to;
  b.set_origin(product.node->origin);
  return b.emit(std::move(op), product.node->inputs);
}

// matmul(column, row) == column * row
Replacement outer_product(Builder& b, Value value) {
  if (!value.as<op::MatMul>() || value.input(0).dim(-1) != 1 || value.input(0).dtype() != value.dtype()) {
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
  const Value unflattened = b.emit(product.node->op, {b.reshape(x, rows), product.input(1)});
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

/// Whether a scaled copy of these weights would be as exact as they are, and take their place.
bool can_scale(Value weights, const std::vector<double>& factors) {
  constexpr std::int64_t most_bytes_duplicated = 1 << 16;
  // Small factors would push float16 weights into the subnormal range, now or when they are narrowed.
  constexpr double smallest_half_factor = 1.0 / 64;
  const Tensor* tensor = constant_of(weights);
  if (tensor == nullptr || (!has_one_use(weights) && tensor->bytes() > most_bytes_duplicated)) return false;
  const bool shrinks =
      std::ranges::all_of(factors, [](double factor) { return std::fabs(factor) < smallest_half_factor; });
  return !shrinks && is_arithmetic(tensor->dtype()) && tensor->dtype() != DType::f64;
}

// (product(x, w) + c) * s == product(x, w * s) + c * s
Replacement scale_into_weights(Builder& b, Value value) {
  std::optional<Linear> linear =
      value.is(Fn::mul) || value.is(Fn::div) ? as_linear(value.input(0)) : std::nullopt;
  if (!linear) return std::nullopt;
  const Value product = linear->product;
  const Value weights = product.input(1);
  std::optional<std::vector<double>> factors = channel_values(value.input(1), channel_axis(product));
  if (!factors) return std::nullopt;
  for (double& factor : *factors) factor = value.is(Fn::div) ? 1 / factor : factor;
  for (std::size_t i = 0; i < linear->bias.size(); ++i) linear->bias[i] *= (*factors)[i];
  if (!can_scale(weights, *factors) || !fit(linear->bias, value.dtype())) return std::nullopt;
  const std::optional<Tensor> folded =
      scaled(*constant_of(weights), product.as<op::Conv>() ? 0 : weights.rank() - 1, *factors);
  if (!folded) return std::nullopt;
  b.set_origin(product.node->origin);
  return with_bias(b, b.emit(product.node->op, {product.input(0), b.constant(*folded)}), linear->bias);
}

}  // namespace

Rules product_rules() { return {cast_into_product, outer_product, unflatten_matmul}; }

Rules affine_rules() { return {merge_shifts, scale_into_weights}; }

}  // namespace ingot::opt
