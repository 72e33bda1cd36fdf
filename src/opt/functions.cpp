// Recognises the activations, softmaxes and norms that exporters decompose. Each rule matches back from the
// last node. GELU's argument is compared as a polynomial and constants to within their rounding, so one rule
// covers many spellings. Once whole, a softmax or a norm computes its statistics in float32 under mixed
// precision, and a softmax can become part of attention.
#include <algorithm>
#include <cmath>
#include <numbers>

#include "opt/match.h"
#include "opt/rules.h"

namespace ingot::opt {
namespace {

/// The coefficients of 1, x, x^2 and x^3.
using Cubic = std::array<double, 4>;

std::optional<Cubic> times(const Cubic& a, const Cubic& b) {
  Cubic result{};
  for (std::size_t i = 0; i < a.size(); ++i) {
    for (std::size_t j = 0; j < b.size(); ++j) {
      if (a[i] == 0 || b[j] == 0) continue;
      if (i + j >= result.size()) return std::nullopt;
      result[i + j] += a[i] * b[j];
    }
  }
  return result;
}

/// `value` as a polynomial in x, however its sums and products are grouped.
std::optional<Cubic> as_cubic(Value value, Value x, int depth = 6) {
  if (value == x) return Cubic{0, 1};
  if (const std::optional<double> number = scalar_of(value)) return Cubic{*number};
  const std::optional<Scaled> scaled = value.is(Fn::neg) ? Scaled{value.input(0), -1} : as_scaled(value);
  if (depth == 0 || !(scaled || value.is(Fn::add) || value.is(Fn::mul))) return std::nullopt;
  std::optional<Cubic> left = as_cubic(value.input(0), x, depth - 1);
  if (!left) return std::nullopt;
  const std::optional<Cubic> right = scaled ? Cubic{scaled->factor} : as_cubic(value.input(1), x, depth - 1);
  if (!right) return std::nullopt;
  if (!value.is(Fn::add)) return times(*left, *right);
  for (std::size_t i = 0; i < left->size(); ++i) (*left)[i] += (*right)[i];
  return left;
}

bool is_cubic(Value value, Value x, const Cubic& wanted) {
  const std::optional<Cubic> cubic = as_cubic(value, x);
  return cubic &&
         std::ranges::equal(*cubic, wanted, [&](double a, double b) { return is_close(a, b, x.dtype()); });
}

/// Moves numeric factors of `value` into `factor`, stopping at a value that something else reads.
Value without_factors(Value value, double& factor) {
  for (int count = 0; count < 2 && has_one_use(value); ++count) {
    const std::optional<Scaled> scaled = as_scaled(value);
    if (!scaled) break;
    factor *= scaled->factor;
    value = scaled->x;
  }
  return value;
}

/// The GELU that x * gate * factor is, if gate * factor == (1 + erf(...)) / 2 or (1 + tanh(...)) / 2.
std::optional<Fn> gelu_kind(Value x, Value gate, double factor) {
  if (!gate.is(Fn::add)) return std::nullopt;
  double slope = 1;
  const Value curve = without_factors(gate.input(0), slope);
  if (scalar_of(gate.input(1)) != slope || slope * factor != 0.5) return std::nullopt;
  if (curve.is(Fn::erf) && is_cubic(curve.input(0), x, {0, 1 / std::numbers::sqrt2})) return Fn::gelu;
  constexpr double linear = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  if (curve.is(Fn::tanh) && is_cubic(curve.input(0), x, {0, linear, 0, 0.044715 * linear}))
    return Fn::gelu_tanh;
  return std::nullopt;
}

// x * (1 + erf(x / sqrt(2))) / 2 == gelu(x), with the half on any factor; likewise with tanh
Replacement recognise_gelu(Builder& b, Value value) {
  double factor = 1;
  const std::optional<Scaled> outer = as_scaled(value);
  const Value product = outer ? outer->x : value;
  if (outer) factor = outer->factor;
  if (!product.is(Fn::mul) || !is_float(value.dtype())) return std::nullopt;
  for (const auto& [left, right] : either_order(product)) {
    double all_factors = factor;
    const Value x = without_factors(left, all_factors);
    const Value gate = without_factors(right, all_factors);
    if (const std::optional<Fn> fn = gelu_kind(x, gate, all_factors)) return b.map(*fn, x);
  }
  return std::nullopt;
}

/// The x of 1 + exp(-x).
Replacement logistic_argument(Value denominator) {
  if (!denominator.is(Fn::add) || !denominator.input(0).is(Fn::exp) || scalar_of(denominator.input(1)) != 1) {
    return std::nullopt;
  }
  const Value exponent = denominator.input(0).input(0);
  const std::optional<Scaled> scaled = as_scaled(exponent);
  return exponent.is(Fn::neg) || (scaled && scaled->factor == -1) ? Replacement(exponent.input(0))
                                                                  : std::nullopt;
}

// 1 / (1 + exp(-x)) == sigmoid(x); x / (1 + exp(-x)) == x * sigmoid(x) == silu(x)
Replacement recognise_logistic(Builder& b, Value value) {
  if (value.is(Fn::mul)) {
    for (const auto& [x, gate] : either_order(value)) {
      if (gate.is(Fn::sigmoid) && gate.input(0) == x) return b.map(Fn::silu, x);
    }
  }
  const Replacement x = value.is(Fn::div) ? logistic_argument(value.input(1)) : std::nullopt;
  if (x && value.input(0) == *x) return b.map(Fn::silu, *x);
  if (x && scalar_of(value.input(0)) == 1) return b.map(Fn::sigmoid, *x);
  return std::nullopt;
}

struct Reduction {
  Value x;
  std::vector<int> axes;
};

std::optional<Reduction> as_reduction(Value value, Combine combine) {
  value = uncast(unbroadcast(value));
  const auto* reduce = value.as<op::Reduce>();
  if (reduce == nullptr || reduce->combine != combine) return std::nullopt;
  return Reduction{uncast(value.input(0)), reduce->axes};
}

/// The x of x - max(x) along `axes`.
Replacement below_maximum(Value value, const std::vector<int>& axes) {
  const std::optional<Reduction> maximum =
      value.is(Fn::sub) ? as_reduction(value.input(1), Combine::max) : std::nullopt;
  if (!maximum || maximum->x != uncast(value.input(0)) || maximum->axes != axes) return std::nullopt;
  return value.input(0);
}

// With d = x - max(x): exp(d) / sum(exp(d)) == softmax(x), and d - log(sum(exp(d))) == log_softmax(x)
Replacement recognise_softmax(Builder& b, Value value) {
  const bool is_log = value.is(Fn::sub) && unbroadcast(value.input(1)).is(Fn::log);
  if (!is_log && !value.is(Fn::div)) return std::nullopt;
  const std::optional<Reduction> sum =
      as_reduction(is_log ? unbroadcast(value.input(1)).input(0) : value.input(1), Combine::sum);
  if (!sum || sum->axes.size() != 1 || !sum->x.is(Fn::exp) ||
      value.input(0) != (is_log ? sum->x.input(0) : sum->x)) {
    return std::nullopt;
  }
  const Replacement x = below_maximum(sum->x.input(0), sum->axes);
  if (!x) return std::nullopt;
  return b.emit(op::Softmax{sum->axes[0], is_log}, {*x});
}

/// sum(x) / count, where the count is a number or a symbolic size.
std::optional<Reduction> as_mean(Value value) {
  value = uncast(unbroadcast(value));
  if (!value.is(Fn::div) && !value.is(Fn::mul)) return std::nullopt;
  std::optional<Reduction> sum = as_reduction(value.input(0), Combine::sum);
  if (!sum || value.input(0).as<op::Broadcast>()) return std::nullopt;
  Dim count = 1;
  for (const int axis : sum->axes) count *= sum->x.dim(axis);
  if (const std::optional<Scaled> scaled = as_scaled(value)) {
    const bool divides = known_number(count) &&
                         is_close(1 / scaled->factor, static_cast<double>(count.sample()), value.dtype());
    // The tolerance must not take the unbiased variance's n - 1 for n.
    const bool is_biased = value.is(Fn::mul) || std::llround(1 / scaled->factor) == count.sample();
    return divides && is_biased ? sum : std::nullopt;
  }
  const Value divisor = view_chain(value.input(1)).source;
  const std::optional<Ramp> size = divisor.as<op::Cast>() ? as_ramp(divisor.input(0)) : std::nullopt;
  return value.is(Fn::div) && size && divisor.type().elements() == 1 && size->offset == count ? sum
                                                                                              : std::nullopt;
}

/// The x of x - mean(x) over `axes`.
Replacement less_its_mean(Value value, const std::vector<int>& axes) {
  const std::optional<Reduction> mean = value.is(Fn::sub) ? as_mean(value.input(1)) : std::nullopt;
  if (!mean || mean->x != uncast(value.input(0)) || mean->axes != axes) return std::nullopt;
  return value.input(0);
}

/// sqrt(mean(d * d) + epsilon), or its reciprocal.
struct Deviation {
  Value d;
  op::Normalize norm;
};

std::optional<Deviation> as_deviation(Value value, bool reciprocal) {
  value = uncast(unbroadcast(value));
  const bool is_root = value.is(reciprocal ? Fn::rsqrt : Fn::sqrt) ||
                       (value.is(Fn::pow) && scalar_of(value.input(1)) == (reciprocal ? -0.5 : 0.5));
  if (!is_root) return std::nullopt;
  const Value radicand = value.input(0);
  const std::optional<double> epsilon = radicand.is(Fn::add) ? scalar_of(radicand.input(1)) : std::nullopt;
  const std::optional<Reduction> mean = as_mean(epsilon ? radicand.input(0) : radicand);
  if (!mean || !mean->x.is(Fn::mul) || mean->x.input(0) != mean->x.input(1)) return std::nullopt;
  if (epsilon && !(*epsilon >= 0 && std::isfinite(*epsilon))) return std::nullopt;
  return Deviation{uncast(mean->x.input(0)), {mean->axes, /*centered=*/false, epsilon.value_or(0)}};
}

// d / sqrt(mean(d * d) + epsilon) == d * rsqrt(...) == normalize(d)
Replacement recognise_norm(Builder& b, Value value) {
  if (!value.is(Fn::div) && !value.is(Fn::mul)) return std::nullopt;
  for (const auto& [d, scale] : either_order(value)) {
    const std::optional<Deviation> deviation = as_deviation(scale, /*reciprocal=*/value.is(Fn::mul));
    if (deviation && deviation->d == uncast(d)) return b.emit(deviation->norm, {d});
    if (value.is(Fn::div)) break;
  }
  return std::nullopt;
}

// normalize(x - mean(x)) == centered normalize(x)
Replacement recognise_centering(Builder& b, Value value) {
  const auto* norm = value.as<op::Normalize>();
  const Replacement x = norm ? less_its_mean(uncast(value.input(0)), norm->axes) : std::nullopt;
  if (!x) return std::nullopt;
  return b.emit(op::Normalize{norm->axes, /*centered=*/true, norm->epsilon}, {b.cast(*x, value.dtype())});
}

/// The y of known * y.
Replacement other_factor(Value product, Value known) {
  if (!product.is(Fn::mul)) return std::nullopt;
  for (const auto& [first, second] : either_order(product)) {
    if (first == known) return second;
  }
  return std::nullopt;
}

// With s = rsqrt(variance + epsilon) * gain: x * s + (bias - mean * s) == normalize(x) * gain + bias.
// TensorFlow spells a layer norm this way.
Replacement recognise_distributed_norm(Builder& b, Value value) {
  if (!value.is(Fn::add) || !value.input(0).is(Fn::mul) || !value.input(1).is(Fn::sub)) return std::nullopt;
  const Value shift = value.input(1);
  for (const auto& [x, scale] : either_order(value.input(0))) {
    const Replacement offset = other_factor(shift.input(1), scale);
    const std::optional<Reduction> mean = offset && scale.is(Fn::mul) ? as_mean(*offset) : std::nullopt;
    if (!mean || mean->x != x) continue;
    std::optional<Deviation> deviation = as_deviation(scale.input(0), /*reciprocal=*/true);
    if (!deviation || deviation->norm.axes != mean->axes || less_its_mean(deviation->d, mean->axes) != x)
      continue;
    deviation->norm.centered = true;
    return b.add(b.mul(b.emit(deviation->norm, {x}), scale.input(1)), shift.input(0));
  }
  return std::nullopt;
}

// cast(normalize(cast(x))) == normalize(x) for 16-bit x, whose statistics are float32 anyway; likewise
// softmax
Replacement drop_casts_around_statistics(Builder& b, Value value) {
  const auto* cast = value.as<op::Cast>();
  if (cast == nullptr || cast->saturate || (cast->to != DType::f16 && cast->to != DType::bf16))
    return std::nullopt;
  const Value wide = value.input(0);
  if (!(wide.as<op::Normalize>() || wide.as<op::Softmax>()) || wide.dtype() != DType::f32 ||
      !has_one_use(wide)) {
    return std::nullopt;
  }
  const auto* widening = wide.input(0).as<op::Cast>();
  if (widening == nullptr || widening->saturate || wide.input(0).input(0).dtype() != cast->to)
    return std::nullopt;
  return b.emit(wide.node->op, {wide.input(0).input(0)});
}

}  // namespace

Rules function_rules() {
  return {recognise_gelu,      recognise_logistic,         recognise_softmax,           recognise_norm,
          recognise_centering, recognise_distributed_norm, drop_casts_around_statistics};
}

}  // namespace ingot::opt
