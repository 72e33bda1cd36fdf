// Expands softmax, norms and quantization into maps and row reductions, so that a target implements only
// those. A variance is taken from the deviations, in a second reduction, since E[x^2] - E[x]^2 cancels.
#include "schedule/instruction_builder.h"

#include <algorithm>

#include "base/check.h"
#include "base/elements.h"

namespace ingot {
namespace {

using Kind = Instruction::Kind;

/// The float type to calculate in for values of `type`.
DType working_type(DType type) { return type == DType::f64 ? type : DType::f32; }

/// Adding this leaves the nearest integer in a float's low bits, at the speed of an addition.
constexpr double rounder = 0x1.8p23;

}  // namespace

bool has_jumps(Fn fn) { return gives_boolean(fn) || (fn >= Fn::sign && fn <= Fn::round) || fn == Fn::rem; }

bool has_edge(Fn fn) {
  constexpr Fn bounded[] = {Fn::sqrt, Fn::log, Fn::log1p, Fn::asin, Fn::acos, Fn::acosh, Fn::atanh, Fn::pow};
  return std::ranges::count(bounded, fn) > 0;
}

int InstructionBuilder::append(Instruction instruction) {
  fused_.instructions.push_back(std::move(instruction));
  return static_cast<int>(fused_.instructions.size()) - 1;
}

int InstructionBuilder::literal(DType dtype, double value) {
  return append(
      {.kind = Kind::literal, .dtype = dtype, .value = Tensor::from_doubles(dtype, {}, {&value, 1})});
}

int InstructionBuilder::size(const Dim& value) {
  if (value.is_constant()) {
    const std::int64_t number = value.sample();
    return append({.kind = Kind::literal,
                   .dtype = DType::i64,
                   .value = Tensor::from_integers(DType::i64, {}, {&number, 1})});
  }
  const View everywhere{-1, DType::i64, fused_.shape, std::vector<Dim>(fused_.shape.size()), value};
  return append({.kind = Kind::position, .dtype = DType::i64, .view = everywhere});
}

int InstructionBuilder::map(Fn fn, std::vector<int> operands, Origin origin) {
  const DType dtype = gives_boolean(fn) ? DType::boolean : type_of(operands.back());
  return append({.kind = Kind::map,
                 .dtype = dtype,
                 .operands = std::move(operands),
                 .fn = fn,
                 .origin = std::move(origin)});
}

int InstructionBuilder::cast(int value, DType to, bool saturate) {
  if (type_of(value) == to && !saturate) return value;
  return append({.kind = Kind::cast, .dtype = to, .operands = {value}, .saturate = saturate});
}

int InstructionBuilder::reduce(Combine combine, int value) {
  return append({.kind = Kind::reduce, .dtype = type_of(value), .operands = {value}, .combine = combine});
}

int InstructionBuilder::compute(const Node& node, const std::vector<int>& operands) {
  const int x = operands.at(0);
  if (const auto* o = node.as<op::Elementwise>()) {
    std::vector<int> given = operands;
    if (has_jumps(o->fn))
      std::ranges::transform(given, given.begin(), [&](int operand) { return settled(operand); });
    return map(o->fn, std::move(given), node.origin);
  }
  if (const auto* o = node.as<op::Cast>()) return cast(is_float(o->to) ? x : settled(x), o->to, o->saturate);
  if (const auto* o = node.as<op::Bitcast>())
    return append({.kind = Kind::bitcast, .dtype = o->to, .operands = {x}});
  if (const auto* o = node.as<op::Quantize>()) return quantize(*o, x, operands[1], operands[2]);
  if (node.as<op::Dequantize>()) return dequantize(x, operands[1], operands[2]);
  if (const auto* o = node.as<op::Reduce>()) return reduce(o->combine, x);
  if (const auto* o = node.as<op::Softmax>()) return softmax(*o, x);
  if (const auto* o = node.as<op::Normalize>()) return normalize(*o, node.types[0].shape, x);
  if (const auto* o = node.as<op::Watch>()) {
    return append({.kind = Kind::watch,
                   .dtype = type_of(x),
                   .operands = {x, literal(DType::f32, o->limit)},
                   .nan_counts = o->nan_counts,
                   .origin = node.origin});
  }
  const int limit = size(std::get<op::CheckIndex>(node.op).limit);
  return append(
      {.kind = Kind::check_index, .dtype = DType::i64, .operands = {x, limit}, .origin = node.origin});
}

int InstructionBuilder::settled(int value) {
  const DType type = type_of(value);
  const Kind kind = fused_.instructions[value].kind;
  const bool is_computed =
      kind == Kind::map || kind == Kind::reduce || kind == Kind::result || kind == Kind::watch;
  return is_computed && is_float(type) && bits_of(type) == 16 ? cast(cast(value, DType::f32), type) : value;
}

bool InstructionBuilder::is_literal(int value, double number) const {
  const Instruction& instruction = fused_.instructions[value];
  return instruction.kind == Kind::literal && instruction.value.to_doubles()[0] == number;
}

int InstructionBuilder::rounded_to_byte(int quotient, int zero) {
  const DType to = type_of(zero);
  const double shift = fused_.instructions[zero].value.to_doubles()[0];
  const int raised = map(Fn::max, {quotient, literal(DType::f32, lowest_value(to) - shift)});
  const int clamped = map(Fn::min, {raised, literal(DType::f32, largest_value(to) - shift)});
  const int sum = map(Fn::add, {clamped, literal(DType::f32, rounder)});
  const int bits = append({.kind = Kind::bitcast, .dtype = DType::i32, .operands = {sum}});
  return cast(shift == 0 ? bits : map(Fn::add, {bits, literal(DType::i32, shift)}), to);
}

void renumber_reads(Instruction& instruction, const std::vector<int>& numbers) {
  for (int& operand : instruction.operands) operand = numbers[operand];
  if (instruction.index >= 0) instruction.index = numbers[instruction.index];
  if (instruction.guard >= 0) instruction.guard = numbers[instruction.guard];
}

std::optional<RoundedByte> as_rounded_byte(const Fused& fused, int number) {
  const Instruction* step = &fused.instructions[number];
  if (step->kind != Kind::cast || !is_integer(step->dtype) || bits_of(step->dtype) != 8) return std::nullopt;
  const DType to = step->dtype;
  const auto go_back = [&] { step = &fused.instructions[number = step->operands[0]]; };
  const auto undo = [&](Fn fn) -> std::optional<double> {
    if (step->kind != Kind::map || step->fn != fn) return std::nullopt;
    const Instruction& other = fused.instructions[step->operands[1]];
    if (other.kind != Kind::literal) return std::nullopt;
    go_back();
    return other.value.to_doubles()[0];
  };
  go_back();
  const double zero = undo(Fn::add).value_or(0);
  if (step->kind != Kind::bitcast || step->dtype != DType::i32) return std::nullopt;
  go_back();
  const bool matches = undo(Fn::add) == rounder && undo(Fn::min) == largest_value(to) - zero &&
                       undo(Fn::max) == lowest_value(to) - zero;
  return matches ? std::optional(RoundedByte{number, static_cast<int>(zero)}) : std::nullopt;
}

int InstructionBuilder::quantize(const op::Quantize& quantize, int x, int scale, int zero) {
  const DType to = type_of(zero);
  const DType narrow = type_of(x);
  const DType wide = bits_of(to) > 16 ? DType::f64 : working_type(narrow);
  int quotient = cast(x, working_type(narrow));
  if (!is_literal(scale, 1)) quotient = map(Fn::div, {quotient, cast(scale, working_type(narrow))});
  // The quotient is rounded to x's type, as it would be if that division stood alone.
  quotient = cast(cast(quotient, narrow), wide);
  if (is_float(to))
    return cast(is_literal(zero, 0) ? quotient : map(Fn::add, {quotient, cast(zero, wide)}), to,
                quantize.saturate);
  if (bits_of(to) == 8 && wide == DType::f32 && is_literal(scale, 1) &&
      fused_.instructions[zero].kind == Kind::literal) {
    return rounded_to_byte(quotient, zero);
  }
  const int sum = map(Fn::add, {map(Fn::round, {quotient}), cast(zero, wide)});
  const int raised = map(Fn::max, {sum, literal(wide, lowest_value(to))});
  return cast(map(Fn::min, {raised, literal(wide, largest_value(to))}), to);
}

int InstructionBuilder::dequantize(int q, int scale, int zero) {
  const DType wide = working_type(type_of(scale));
  const DType exact = is_integer(type_of(q)) && bits_of(type_of(q)) > 16 ? DType::i64 : wide;
  const bool is_known = fused_.instructions[zero].kind == Kind::literal;
  const int shift =
      is_known ? literal(exact, fused_.instructions[zero].value.to_doubles()[0]) : cast(zero, exact);
  const int centered = cast(is_literal(zero, 0) ? q : map(Fn::sub, {cast(q, exact), shift}), wide);
  return cast(map(Fn::mul, {centered, cast(scale, wide)}), type_of(scale));
}

int InstructionBuilder::softmax(const op::Softmax& softmax, int x) {
  const int shifted = map(Fn::sub, {x, reduce(Combine::max, x)});
  const int weight = map(Fn::exp, {shifted});
  const int one = literal(type_of(x), 1);
  if (!softmax.log) return map(Fn::mul, {weight, map(Fn::div, {one, reduce(Combine::sum, weight)})});
  // The largest scores weigh 1 each. Summed apart, they cannot swamp the rest, which are the winner's whole
  // result.
  const int zero = literal(type_of(x), 0);
  const int is_lower = map(Fn::less, {shifted, zero});
  const int lower = reduce(Combine::sum, map(Fn::select, {is_lower, weight, zero}));
  const int largest = reduce(Combine::sum, map(Fn::select, {is_lower, zero, weight}));
  return map(Fn::sub, {shifted, map(Fn::log1p, {map(Fn::add, {lower, map(Fn::sub, {largest, one})})})});
}

int InstructionBuilder::normalize(const op::Normalize& normalize, const Shape& shape, int x) {
  const DType wide = working_type(type_of(x));
  Dim row_length = 1;
  for (const int axis : normalize.axes) row_length *= shape[axis];
  const int count = row_length.is_constant() ? literal(wide, static_cast<double>(row_length.sample()))
                                             : cast(size(row_length), wide);
  const auto mean = [&](int value) { return map(Fn::div, {reduce(Combine::sum, value), count}); };

  int deviation = cast(x, wide);
  if (normalize.centered) deviation = map(Fn::sub, {deviation, mean(deviation)});
  const int variance = mean(map(Fn::mul, {deviation, deviation}));
  const int scale = map(Fn::rsqrt, {map(Fn::add, {variance, literal(wide, normalize.epsilon)})});
  return cast(map(Fn::mul, {deviation, scale}), type_of(x));
}

}  // namespace ingot
