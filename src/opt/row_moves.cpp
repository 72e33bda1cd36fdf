// Windowed models shift an image's rows of channels, sort them into windows, and undo both afterwards. Each
// shift and each sort is a pass through memory. Together they are one Gather of rows, which needs no pass at
// all: it moves into the sum that reads it, or to before the norm that feeds it.
#include "opt/row_moves.h"

#include <algorithm>
#include <cstdint>
#include <iterator>
#include <optional>
#include <utility>
#include <variant>
#include <vector>

#include "opt/match.h"

namespace ingot::opt {
namespace {

/// A shorter row would not repay its index.
constexpr std::int64_t shortest_row = 16;
constexpr int most_steps = 16;

Shape with_last(Shape shape, const Dim& length) {
  shape.back() = length;
  return shape;
}

/// Whether the value is a view that leaves the last axis as it is.
bool views_rows(Value value) {
  if (!is_view(value.node->op) || value.as<op::Broadcast>() || value.input(0).rank() < 2 ||
      value.rank() < 2 || value.dim(-1) != value.input(0).dim(-1))
    return false;
  if (const auto* transpose = value.as<op::Transpose>())
    return transpose->permutation.back() == value.rank() - 1;
  const auto* slice = value.as<op::Slice>();
  return slice == nullptr || slice->steps.back() == 1;
}

/// Whether it joins slices of one value, as a roll does.
bool shifts_rows(Value value) {
  const auto* concat = value.as<op::Concat>();
  return concat != nullptr && concat->axis + 1 < value.rank() &&
         std::ranges::all_of(value.node->inputs, [&](Value part) {
           return part.as<op::Slice>() && views_rows(part) && has_one_use(part) &&
                  part.input(0) == value.input(0).input(0);
         });
}

/// Whether it merges axes that were split and then reordered, which no strides can express.
bool sorts_rows(Value value) {
  const auto* transpose = value.as<op::Reshape>() ? value.input(0).as<op::Transpose>() : nullptr;
  if (transpose == nullptr || !value.input(0).input(0).as<op::Reshape>()) return false;
  return std::ranges::any_of(
      reshape_groups(value.input(0).shape(), value.shape()), [&](const AxisGroup& group) {
        return !std::ranges::is_sorted(group.from, {},
                                       [&](int axis) { return transpose->permutation[axis]; }) ||
               (!group.from.empty() &&
                transpose->permutation[group.from.back()] - transpose->permutation[group.from.front()] >
                    group.from.back() - group.from.front());
      });
}

/// The steps that lead from `source` to a value and only move whole rows, which nothing else reads.
struct RowMoves {
  Value source;
  /// How often the first step reads the source.
  int reads = 1;
  /// The last comes first.
  std::vector<Value> steps;
  int copies = 0;

  explicit RowMoves(Value value) : source(value) {
    while (source.node->uses == reads && std::ssize(steps) < most_steps) {
      const bool shifts = shifts_rows(source);
      if (!shifts && !views_rows(source)) break;
      steps.push_back(source);
      copies += shifts || sorts_rows(source) ? 1 : 0;
      reads = static_cast<int>(source.node->inputs.size());
      source = shifts ? source.input(0).input(0) : source.input(0);
    }
  }

  /// For each row of the value, its number in the source. It is a constant unless sizes are symbolic.
  Value numbers(Builder& b) const {
    const Shape rows = with_last(source.shape(), 1);
    Value moved = b.reshape(b.emit(op::Iota{product(rows)}, {}), rows);
    const auto viewed = [&](Value view) {
      Op op = view.node->op;
      if (auto* reshape = std::get_if<op::Reshape>(&op)) reshape->shape.back() = 1;
      if (auto* slice = std::get_if<op::Slice>(&op)) slice->shape.back() = 1;
      return b.emit(std::move(op), {moved});
    };
    for (auto step = steps.rbegin(); step != steps.rend(); ++step) {
      std::vector<Value> parts;
      if (step->as<op::Concat>())
        std::ranges::transform(step->node->inputs, std::back_inserter(parts), viewed);
      moved = parts.empty() ? viewed(*step) : b.emit(step->node->op, std::move(parts));
    }
    return b.reshape(moved, Shape(moved.shape().begin(), moved.shape().end() - 1));
  }
};

bool is_same_for_every_row(Value value) {
  return value.as<op::Broadcast>() && value.input(0).type().elements() == value.input(0).dim(-1);
}

/// The operand that gives a row of the value its own numbers, if only that row of one operand does.
std::optional<Value> row_operand(Value value) {
  if (const auto* norm = value.as<op::Normalize>())
    return norm->axes == std::vector{value.rank() - 1} ? std::optional(value.input(0)) : std::nullopt;
  if (!value.as<op::Elementwise>() && !value.as<op::Cast>()) return std::nullopt;
  std::vector<Value> varying = value.node->inputs;
  std::erase_if(varying, is_same_for_every_row);
  return varying.size() == 1 ? std::optional(varying[0]) : std::nullopt;
}

/// A norm of each row and what follows it, up to `value`, which comes first. Empty if there is none.
std::vector<Value> norm_before(Value value, int reads) {
  std::vector<Value> steps;
  while (value.node->uses == reads && std::ssize(steps) < most_steps) {
    const std::optional<Value> operand = row_operand(value);
    if (!operand) break;
    steps.push_back(value);
    if (value.as<op::Normalize>()) return steps;
    value = *operand;
    reads = 1;
  }
  return {};
}

std::optional<Value> as_gather(Builder& b, Value value, bool is_summand) {
  if (!is_float(value.dtype()) || value.rank() < 2 || value.dim(-1).sample() < shortest_row ||
      is_empty(value) || value.node->is_constant)
    return std::nullopt;
  const RowMoves moves(value);
  if (moves.copies == 0) return std::nullopt;
  std::vector<Value> norm;
  if (is_at_most(value.type().elements(), moves.source.type().elements()))
    norm = norm_before(moves.source, moves.reads);
  if (moves.copies == 1 && norm.empty() && !is_summand) return std::nullopt;

  const Value data = norm.empty() ? moves.source : norm.back().input(0);
  const Shape table = {product(with_last(data.shape(), 1)), data.dim(-1)};
  Value rows = b.gather(b.reshape(data, table), moves.numbers(b), 0);
  for (auto step = norm.rbegin(); step != norm.rend(); ++step) {
    Op op = step->node->op;
    if (auto* normalize = std::get_if<op::Normalize>(&op)) normalize->axes = {rows.rank() - 1};
    std::vector<Value> operands = step->node->inputs;
    for (Value& operand : operands) {
      operand = step != norm.rbegin() && is_same_for_every_row(operand)
                    ? b.broadcast(b.reshape(operand.input(0), {operand.input(0).dim(-1)}), rows.shape())
                    : rows;
    }
    rows = b.emit(std::move(op), std::move(operands));
  }
  return rows;
}

// Rolls and window partitions of x == gather(x), which commutes with a norm of each row
Replacement gather_moved_rows(Builder& b, Value value) {
  if (!value.is(Fn::add) && !value.as<op::MatMul>()) return std::nullopt;
  std::vector<Value> operands = value.node->inputs;
  for (int i = 0; i < (value.is(Fn::add) ? 2 : 1); ++i)
    operands[i] = as_gather(b, operands[i], value.is(Fn::add)).value_or(operands[i]);
  return operands == value.node->inputs ? std::nullopt
                                        : Replacement(b.emit(value.node->op, std::move(operands)));
}

}  // namespace

Rules row_move_rules() { return {gather_moved_rows}; }

}  // namespace ingot::opt
