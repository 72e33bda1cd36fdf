// Algebraic simplification and strength reduction. An identity is used only if it holds for NaN, infinities
// and signed zeros too, so x * 0 stays, and so does most x + 0. Division by a constant has a backward pass of
// its own, since a rounded reciprocal is allowed only where every reader rounds far more.
#include <algorithm>
#include <cmath>
#include <limits>

#include "base/elements.h"
#include "ir/matmul.h"
#include "opt/match.h"
#include "opt/passes.h"
#include "opt/rules.h"

namespace ingot::opt {
namespace {

constexpr double infinity = std::numeric_limits<double>::infinity();

bool is_commutative(Fn fn) {
  return fn == Fn::add || fn == Fn::mul || fn == Fn::min || fn == Fn::max || fn == Fn::bit_and ||
         fn == Fn::bit_or || fn == Fn::bit_xor || fn == Fn::equal;
}

// c + x == x + c. Other rules then look for a constant on the right only.
Replacement constant_to_the_right(Builder& b, Value value) {
  const auto* elementwise = value.as<op::Elementwise>();
  if (elementwise == nullptr || !is_commutative(elementwise->fn) ||
      !constant_of(unbroadcast(value.input(0))) || constant_of(unbroadcast(value.input(1)))) {
    return std::nullopt;
  }
  return b.emit(*elementwise, {value.input(1), value.input(0)});
}

/// The right operand with which `fn` changes nothing.
std::optional<double> neutral_operand(Fn fn, DType type) {
  const bool is_boolean = type == DType::boolean;
  switch (fn) {
    case Fn::add:
    case Fn::sub:
    case Fn::bit_or:
    case Fn::bit_xor:
    case Fn::shift_left:
    case Fn::shift_right: return 0;
    case Fn::mul:
    case Fn::div:
    case Fn::pow: return 1;
    case Fn::bit_and:
    case Fn::equal: return is_boolean ? std::optional(1.0) : std::nullopt;
    case Fn::min: return is_float(type) ? infinity : largest_value(type);
    case Fn::max: return is_float(type) ? -infinity : lowest_value(type);
    default: return std::nullopt;
  }
}

/// Whether the value comes from sums that may be taken in any order, so that its zeros have no certain sign.
bool is_summed(Value value) {
  value = uncast(view_chain(value).source);
  const auto* norm = value.as<op::Normalize>();
  return is_matmul(value.node->op) || value.as<op::Conv>() || (norm != nullptr && norm->centered);
}

// x * 1 == x - 0 == min(x, inf) == (x and true) == x
Replacement drop_neutral_operand(Builder&, Value value) {
  const auto* elementwise = value.as<op::Elementwise>();
  if (elementwise == nullptr || arity(elementwise->fn) != 2) return std::nullopt;
  const std::optional<double> number = scalar_of(value.input(1));
  if (!number || number != neutral_operand(elementwise->fn, value.input(0).dtype())) return std::nullopt;
  // -0 + 0 is +0.
  const bool adds_zero = value.is(std::signbit(*number) ? Fn::sub : Fn::add) && is_float(value.dtype());
  return adds_zero && !is_summed(value.input(0)) ? std::nullopt : Replacement(value.input(0));
}

// --x == not not x == x
Replacement drop_double_negation(Builder&, Value value) {
  for (const Fn fn : {Fn::neg, Fn::bit_not}) {
    if (value.is(fn) && value.input(0).is(fn)) return value.input(0).input(0);
  }
  return std::nullopt;
}

// x ** 2 == x * x; x ** 3 == x * x * x; x ** -1 == 1 / x
Replacement expand_small_power(Builder& b, Value value) {
  if (!value.is(Fn::pow)) return std::nullopt;
  const Value x = value.input(0);
  const std::optional<double> exponent = scalar_of(value.input(1));
  if (exponent == 2) return b.mul(x, x);
  if (exponent == 3) return b.mul(b.mul(x, x), x);
  if (exponent == -1 && is_float(x.dtype())) return b.div(1.0, x);
  return std::nullopt;
}

// 1 / sqrt(x) == rsqrt(x)
Replacement reciprocal_root(Builder& b, Value value) {
  if (!value.is(Fn::div) || !value.input(1).is(Fn::sqrt) || scalar_of(value.input(0)) != 1)
    return std::nullopt;
  return b.map(Fn::rsqrt, value.input(1).input(0));
}

// select(true, x, y) == select(c, x, x) == x; select(not c, x, y) == select(c, y, x);
// select(c, true, false) == c
Replacement simplify_select(Builder& b, Value value) {
  if (!value.is(Fn::select)) return std::nullopt;
  const Value condition = value.input(0);
  const Value if_true = value.input(1);
  const Value if_false = value.input(2);
  if (const std::optional<double> known = scalar_of(condition)) return *known != 0 ? if_true : if_false;
  if (if_true == if_false) return if_true;
  if (const Value source = unbroadcast(condition); source.is(Fn::bit_not)) {
    return b.select(source.input(0), if_false, if_true);
  }
  if (value.dtype() == DType::boolean && scalar_of(if_true) == 1 && scalar_of(if_false) == 0)
    return condition;
  return std::nullopt;
}

/// Whether every value of `from` is a value of `to`.
bool holds_exactly(DType to, DType from) {
  if (!is_arithmetic(to) || !is_arithmetic(from)) return false;
  if (is_float(from)) return is_float(to) && bits_of(to) > bits_of(from);
  if (is_float(to)) {
    const int digits = to == DType::f64 ? 53 : to == DType::f32 ? 24 : float_format(to).mantissa_bits + 1;
    return from == DType::boolean || bits_of(from) <= digits;
  }
  return lowest_value(to) <= lowest_value(from) && largest_value(to) >= largest_value(from);
}

// cast(cast(x)) == cast(x), if the first loses nothing
Replacement merge_casts(Builder& b, Value value) {
  const auto* outer = value.as<op::Cast>();
  const auto* inner = outer ? value.input(0).as<op::Cast>() : nullptr;
  if (inner == nullptr || inner->saturate) return std::nullopt;
  const Value x = value.input(0).input(0);
  // A negative float saturates in uint64, where a negative integer wraps.
  const bool changes_rule = outer->to == DType::u64 && is_float(inner->to) && !is_float(x.dtype());
  if (changes_rule || !holds_exactly(inner->to, x.dtype())) return std::nullopt;
  return b.emit(*outer, {x});
}

/// 1 / divisor, if every element of that is a normal number, and is exact unless it `may_round`.
std::optional<Tensor> reciprocals(const Weight& divisor, bool may_round) {
  constexpr std::int64_t most_elements = 1 << 16;
  const bool is_wide = divisor.dtype() == DType::f32 || divisor.dtype() == DType::f64;
  if (!is_wide || divisor.elements() > most_elements) return std::nullopt;
  std::vector<double> values = divisor.to_doubles();
  for (double& value : values) {
    if (!may_round && !is_power_of_two(value)) return std::nullopt;
    value = 1 / value;
    if (!std::isnormal(static_cast<float>(value))) return std::nullopt;
  }
  return Tensor::from_doubles(divisor.dtype(), divisor.shape(), values);
}

/// Whether the precision lets the node round its first operand to 16 bits or fewer.
bool rounds_operand(const Node& node, Precision precision) {
  if (node.as<op::Quantize>()) return precision == Precision::int8 || precision == Precision::fp8;
  return node.as<op::Conv>() && node.inputs[0].dtype() == DType::f32 && precision != Precision::fp32 &&
         precision != Precision::tf32;
}

/// For each node, whether its result is only rounded so, after being moved, shifted and scaled.
std::vector<bool> only_rounded(const Graph& graph, Precision precision) {
  std::vector<bool> rounded(graph.nodes().size(), true);
  for (const Value& output : graph.outputs()) rounded[output.node->id] = false;
  for (auto entry = graph.nodes().rbegin(); entry != graph.nodes().rend(); ++entry) {
    Node& node = **entry;
    const auto applies = [&](Fn fn) { return node.result().is(fn); };
    const bool is_linear =
        is_view(node.op) || node.as<op::Pad>() || applies(Fn::add) || applies(Fn::sub) || applies(Fn::mul);
    for (std::size_t i = 0; i < node.inputs.size(); ++i) {
      const bool passes = rounds_operand(node, precision)
                              ? i == 0
                              : rounded[node.id] && (is_linear || (applies(Fn::div) && i == 0));
      if (!passes) rounded[node.inputs[i].node->id] = false;
    }
  }
  return rounded;
}

}  // namespace

Rules algebra_rules() {
  return {constant_to_the_right, drop_neutral_operand, drop_double_negation, expand_small_power,
          reciprocal_root,       simplify_select,      merge_casts};
}

bool multiply_by_reciprocals(Graph& graph, Precision precision) {
  const std::vector<bool> rounded = only_rounded(graph, precision);
  Builder b(graph);
  bool changed = false;
  for (std::size_t id = 0; id < rounded.size(); ++id) {
    Node& node = *graph.nodes()[id];
    if (node.types.empty() || !node.result().is(Fn::div)) continue;
    const Weight* divisor = constant_of(unbroadcast(node.inputs[1]));
    const std::optional<Tensor> factor =
        divisor != nullptr ? reciprocals(*divisor, rounded[id]) : std::nullopt;
    if (!factor) continue;
    b.set_origin(node.origin);
    graph.replace(node, {b.mul(node.inputs[0], b.constant(*factor))});
    changed = true;
  }
  if (changed) graph.tidy();
  return changed;
}

}  // namespace ingot::opt
