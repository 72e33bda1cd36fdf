// Evaluates float arithmetic on sizes exactly, as fractions with symbolic numerators. Otherwise a size that
// passes through a float would be data, which the host has to read back in the middle of each run.
#include "lower/float_sizes.h"

#include <cmath>

#include "ref/fold.h"

namespace ingot::lowering {
namespace {

constexpr std::int64_t most_elements = 16;
constexpr int most_nodes = 96;
/// float32 holds every integer up to twice this, so a quotient of two such rounds to a whole number only if
/// it is one.
constexpr std::int64_t exact_below = 1 << 23;
constexpr std::int64_t largest_denominator = 1 << 10;

struct Fraction {
  Dim numerator;
  /// Positive.
  std::int64_t denominator = 1;

  /// Otherwise the float has been rounded, and is only good for rounding to an integer.
  bool is_exact() const { return (denominator & (denominator - 1)) == 0; }
};

using Fractions = std::optional<std::vector<Fraction>>;

std::optional<Fraction> fraction_of(double value) {
  for (std::int64_t denominator = 1; denominator <= largest_denominator; denominator *= 2) {
    const double numerator = value * static_cast<double>(denominator);
    if (std::fabs(numerator) < exact_below && numerator == std::floor(numerator)) {
      return Fraction{static_cast<std::int64_t>(numerator), denominator};
    }
  }
  return std::nullopt;
}

std::optional<Fraction> combined(Fn fn, const Fraction& x, const Fraction& y) {
  if (!x.is_exact() || !y.is_exact()) return std::nullopt;
  const std::int64_t common = std::max(x.denominator, y.denominator);
  const Dim left = x.numerator * (common / x.denominator);
  const Dim right = y.numerator * (common / y.denominator);
  switch (fn) {
    case Fn::add: return Fraction{left + right, common};
    case Fn::sub: return Fraction{left - right, common};
    case Fn::min: return Fraction{decide_min(left, right), common};
    case Fn::max: return Fraction{decide_max(left, right), common};
    case Fn::mul: return Fraction{x.numerator * y.numerator, x.denominator * y.denominator};
    case Fn::div:
      if (!right.is_constant() || right.sample() <= 0) return std::nullopt;
      return Fraction{left, right.sample()};
    default: return std::nullopt;
  }
}

std::optional<Fraction> applied(Fn fn, const Fraction& x) {
  if (fn == Fn::floor) return Fraction{floor_div(x.numerator, x.denominator)};
  if (fn == Fn::ceil) return Fraction{ceil_div(x.numerator, x.denominator)};
  if (fn == Fn::neg) return Fraction{-x.numerator, x.denominator};
  return std::nullopt;
}

class Formula {
 public:
  Fractions evaluate(Value value) {
    const bool is_short =
        value.rank() <= 1 && is_static(value.shape()) && value.type().elements().sample() <= most_elements;
    if (!is_short || ++nodes_ > most_nodes || (is_float(value.dtype()) && bits_of(value.dtype()) < 32))
      return std::nullopt;
    const Fractions result = is_float(value.dtype()) ? of_floats(value) : of_integers(value);
    if (!result) return result;
    for (const Fraction& x : *result) {
      if (std::abs(x.numerator.sample()) >= exact_below || x.denominator > largest_denominator)
        return std::nullopt;
      numerators_.push_back(x.numerator);
    }
    return result;
  }

  void guard_magnitudes() const {
    for (const Dim& numerator : numerators_) {
      decide_less(numerator, exact_below);
      decide_less(-exact_below, numerator);
    }
  }

 private:
  static Fractions of_integers(Value value) {
    const auto sizes = ref::known_sizes(value);
    if (!sizes) return std::nullopt;
    std::vector<Fraction> result;
    for (const Dim& size : *sizes) result.push_back({size});
    return result;
  }

  Fractions of_floats(Value value) {
    std::vector<std::vector<Fraction>> operands;
    for (const Value& input : value.node->inputs) {
      Fractions operand = evaluate(input);
      if (!operand) return std::nullopt;
      operands.push_back(std::move(*operand));
    }
    if (value.as<op::Cast>() || value.as<op::Reshape>()) return operands[0];
    std::vector<Fraction> result;
    if (value.as<op::Concat>()) {
      for (const auto& part : operands) result.insert(result.end(), part.begin(), part.end());
      return result;
    }
    for (std::int64_t i = 0; i < value.type().elements().sample(); ++i) {
      const std::optional<Fraction> x = element(value, operands, i);
      if (!x) return std::nullopt;
      result.push_back(*x);
    }
    return result;
  }

  static std::optional<Fraction> element(Value value, const std::vector<std::vector<Fraction>>& operands,
                                         std::int64_t i) {
    if (const auto* constant = value.as<op::Constant>()) return fraction_of(constant->value.to_doubles()[i]);
    if (value.as<op::Broadcast>()) return operands[0][0];
    if (const auto* slice = value.as<op::Slice>())
      return operands[0][slice->starts[0].fix() + i * slice->steps[0]];
    const auto* map = value.as<op::Elementwise>();
    if (map == nullptr || operands.size() > 2) return std::nullopt;
    return operands.size() == 1 ? applied(map->fn, operands[0][i])
                                : combined(map->fn, operands[0][i], operands[1][i]);
  }

  int nodes_ = 0;
  std::vector<Dim> numerators_;
};

}  // namespace

std::optional<std::vector<Dim>> truncated_sizes(Value value) {
  Formula formula;
  const Fractions fractions = value.node->is_constant ? std::nullopt : formula.evaluate(value);
  if (!fractions) return std::nullopt;
  formula.guard_magnitudes();
  std::vector<Dim> sizes;
  for (const Fraction& x : *fractions) {
    const bool rounds_up = x.denominator > 1 && decide_less(x.numerator, 0);
    sizes.push_back(applied(rounds_up ? Fn::ceil : Fn::floor, x)->numerator);
  }
  return sizes;
}

}  // namespace ingot::lowering
