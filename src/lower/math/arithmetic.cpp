#include "base/elements.h"
#include "lower/float_sizes.h"
#include "lower/idioms.h"
#include "ref/fold.h"

namespace ingot::lowering {
namespace {

template <Fn fn>
Value unary(Context& c) {
  return c.b.map(fn, c.input(0));
}

/// Before opset 7, an attribute says where the second operand's axes lie among the first's.
Value second_operand(Context& c) {
  if (c.opset >= 7 || !c.has("axis") || !c.flag("broadcast")) return c.input(1);
  const int rank = c.input(0).rank();
  return placed(c.b, c.input(1), c.axis("axis", 0, rank), rank);
}

template <Fn fn>
Value binary(Context& c) {
  return c.b.map(fn, c.input(0), second_operand(c));
}

template <Fn fn>
Value swapped(Context& c) {
  return c.b.map(fn, second_operand(c), c.input(0));
}

template <Fn fn>
Value variadic(Context& c) {
  Value result = c.input(0);
  for (const Value& operand : c.inputs(1)) result = c.b.map(fn, result, operand);
  return result;
}

/// x - log(sum(exp(x))) is a log-softmax. Rounded step by step, its small results would all be zero.
Value subtract(Context& c) {
  const Value x = c.input(0);
  const Value y = second_operand(c);
  const auto* sum = y.is(Fn::log) ? y.input(0).as<op::Reduce>() : nullptr;
  if (sum != nullptr && sum->combine == Combine::sum && sum->axes.size() == 1) {
    const Value terms = y.input(0).input(0);
    if (terms.is(Fn::exp) && terms.input(0) == x) {
      // A log-softmax is NaN throughout a row that holds infinity.
      return c.b.select(c.b.equal(c.b.reduce(Combine::max, x, sum->axes), infinity), c.b.sub(x, infinity),
                        c.b.emit(op::Softmax{.axis = sum->axes[0], .log = true}, {x}));
    }
  }
  return c.b.sub(x, y);
}

Value mean_of_inputs(Context& c) {
  Value sum = widened(c.b, c.input(0));
  for (const Value& operand : c.inputs(1)) sum = c.b.add(sum, widened(c.b, operand));
  return c.b.cast(c.b.div(sum, c.input_count()), c.input(0).dtype());
}

/// A type that holds both operands of a power. An exponent that was rounded or wrapped could change its sign
/// or its parity.
DType power_type(DType base, Value exponent) {
  const DType given = exponent.dtype();
  if (given == base) return base;
  if (!is_float(base)) return is_float(given) ? DType::f64 : base == DType::u64 ? base : DType::i64;
  const std::optional<double> known = uniform_value(exponent);
  const bool fits =
      given == DType::f32 || bits_of(given) <= 16 || (known && rounded_to(DType::f32, *known) == *known);
  return fits ? wide_type(base) : DType::f64;
}

Value power(Context& c) {
  const Value base = c.input(0);
  const Value exponent = second_operand(c);
  const DType type = power_type(base.dtype(), exponent);
  return c.b.cast(c.b.map(Fn::pow, c.b.cast(base, type), c.b.cast(exponent, type)), base.dtype());
}

Value modulo(Context& c) {
  Builder& b = c.b;
  const Value x = c.input(0);
  const Value divisor = c.input(1);
  if (c.flag("fmod")) return b.map(Fn::rem, x, divisor);
  // Sizes stay symbolic, where the general form would guard on the remainder's sign.
  const Shape shape = broadcast_shapes(x.shape(), divisor.shape());
  auto sizes = x.dtype() == DType::i64 ? ref::known_sizes(b.broadcast(x, shape)) : std::nullopt;
  const auto divisors = sizes ? ref::known_sizes(b.broadcast(divisor, shape)) : std::nullopt;
  if (!divisors || (is_static(*sizes) && is_static(*divisors))) return floored_remainder(b, x, divisor);
  for (std::size_t i = 0; i < sizes->size(); ++i) (*sizes)[i] = floor_mod((*sizes)[i], (*divisors)[i]);
  return b.sizes(std::move(*sizes), shape);
}

Value bit_shift(Context& c) {
  INGOT_REQUIRE(c.has("direction"), "the attribute 'direction' is missing");
  const bool left = c.choice("direction", {"LEFT", "RIGHT"}) == "LEFT";
  return c.b.map(left ? Fn::shift_left : Fn::shift_right, c.input(0), c.input(1));
}

Value clip(Context& c) {
  Value x = c.input(0);
  if (c.has("min")) x = c.b.max(x, c.real("min"));
  if (c.has_input(1)) x = c.b.max(x, c.scalar_input(1));
  if (c.has("max")) x = c.b.min(x, c.real("max"));
  if (c.has_input(2)) x = c.b.min(x, c.scalar_input(2));
  return x;
}

/// The 8-bit floats have no arithmetic of their own.
Value comparable(Builder& b, Value x) { return is_arithmetic(x.dtype()) ? x : widened(b, x); }

Value is_infinite(Context& c) {
  const Value x = comparable(c.b, c.input(0));
  const bool positive = c.flag("detect_positive", true);
  const bool negative = c.flag("detect_negative", true);
  if (!positive && !negative) return c.b.full(DType::boolean, x.shape(), 0);
  return positive && negative ? c.b.equal(c.b.map(Fn::abs, x), infinity)
                              : c.b.equal(x, positive ? infinity : -infinity);
}

/// Rounds to a power of two, down or to the nearest, so that a cast that rounds up changes nothing more.
Value to_power_of_two(Builder& b, Value x, bool nearest) {
  constexpr double half_of_mantissa = 1 << 22;
  constexpr double sign_and_exponent = 0xff800000;
  const Value single = b.cast(x, DType::f32);
  const Value bits = b.add(b.emit(op::Bitcast{DType::u32}, {single}), nearest ? half_of_mantissa : 0);
  const Value rounded = b.emit(op::Bitcast{DType::f32}, {b.map(Fn::bit_and, bits, sign_and_exponent)});
  return b.select(b.map(Fn::is_nan, single), single, rounded);
}

Value converted(Context& c, DType to) {
  Value x = c.input(0);
  if (x.dtype() == to) return x;
  if (is_float(x.dtype()) && (to == DType::i64 || to == DType::i32)) {
    if (auto sizes = truncated_sizes(x)) return c.b.cast(c.b.sizes(std::move(*sizes), x.shape()), to);
  }
  const std::string rounding = c.choice("round_mode", {"up", "down", "nearest"});
  if (to == DType::f8e8m0 && rounding != "up") x = to_power_of_two(c.b, x, rounding == "nearest");
  // ONNX rounds to its integers of 4 and 2 bits, and truncates to the others.
  if (is_float(x.dtype()) && is_integer(to) && bits_of(to) < 8) x = c.b.map(Fn::round, x);
  return c.b.cast(x, to, is_float(to) && bits_of(to) == 8 && c.flag("saturate", true));
}

Value bit_cast(Context& c) {
  const Value x = c.input(0);
  const DType to = c.dtype("to");
  INGOT_REQUIRE(bits_of(to) == bits_of(x.dtype()), "cannot read {} as {}, whose width differs", x.type(), to);
  return c.b.emit(op::Bitcast{to}, {x});
}

}  // namespace

void add_arithmetic(OperatorTable& table) {
  table.add("Abs", unary<Fn::abs>);
  table.add("Acos", unary<Fn::acos>);
  table.add("Acosh", unary<Fn::acosh>);
  table.add("Asin", unary<Fn::asin>);
  table.add("Asinh", unary<Fn::asinh>);
  table.add("Atan", unary<Fn::atan>);
  table.add("Atanh", unary<Fn::atanh>);
  table.add("BitwiseNot", unary<Fn::bit_not>);
  table.add("Ceil", unary<Fn::ceil>);
  table.add("Cos", unary<Fn::cos>);
  table.add("Cosh", unary<Fn::cosh>);
  table.add("Erf", unary<Fn::erf>);
  table.add("Exp", unary<Fn::exp>);
  table.add("Expm1", unary<Fn::expm1>);
  table.add("Floor", unary<Fn::floor>);
  table.add("Log", unary<Fn::log>);
  table.add("Log1p", unary<Fn::log1p>);
  table.add("Neg", unary<Fn::neg>);
  table.add("Not", unary<Fn::bit_not>);
  table.add("Round", unary<Fn::round>);
  table.add("Sigmoid", unary<Fn::sigmoid>);
  table.add("Sign", unary<Fn::sign>);
  table.add("Sin", unary<Fn::sin>);
  table.add("Sinh", unary<Fn::sinh>);
  table.add("Sqrt", unary<Fn::sqrt>);
  table.add("Tan", unary<Fn::tan>);
  table.add("Tanh", unary<Fn::tanh>);
  table.add("Reciprocal", +[](Context& c) { return c.b.div(1, c.input(0)); });
  table.add("IsNaN", +[](Context& c) { return c.b.map(Fn::is_nan, comparable(c.b, c.input(0))); });
  table.add("IsInf", is_infinite);

  table.add("Add", binary<Fn::add>);
  table.add("Sub", subtract);
  table.add("Mul", binary<Fn::mul>);
  table.add("Div", binary<Fn::div>);
  table.add("Pow", power);
  table.add("Mod", modulo);
  table.add("And", binary<Fn::bit_and>);
  table.add("Or", binary<Fn::bit_or>);
  table.add("Xor", binary<Fn::bit_xor>);
  table.add("BitwiseAnd", binary<Fn::bit_and>);
  table.add("BitwiseOr", binary<Fn::bit_or>);
  table.add("BitwiseXor", binary<Fn::bit_xor>);
  table.add("BitShift", bit_shift);
  table.add("Equal", binary<Fn::equal>);
  table.add("Less", binary<Fn::less>);
  table.add("LessOrEqual", binary<Fn::less_equal>);
  table.add("Greater", swapped<Fn::less>);
  table.add("GreaterOrEqual", swapped<Fn::less_equal>);

  table.add("Max", variadic<Fn::max>);
  table.add("Min", variadic<Fn::min>);
  table.add("Sum", variadic<Fn::add>);
  table.add("Mean", mean_of_inputs);
  table.add("Clip", clip);
  table.add("Where", +[](Context& c) { return c.b.select(c.input(0), c.input(1), c.input(2)); });

  table.add("Cast", +[](Context& c) { return converted(c, c.dtype("to")); });
  table.add("CastLike", +[](Context& c) { return converted(c, c.input(1).dtype()); });
  table.add("BitCast", bit_cast);
}

}  // namespace ingot::lowering
