#include "targets/cpu/loops/padding.h"

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <iterator>
#include <optional>

#include "base/check.h"
#include "base/parallel.h"

namespace ingot::cpu {
namespace {

using Kind = Instruction::Kind;

/// The value of an instruction that is the same size at every point.
std::optional<Dim> as_size(const Instruction& instruction) {
  if (instruction.dtype != DType::i64) return std::nullopt;
  if (instruction.kind == Kind::literal) return *instruction.value.data_as<std::int64_t>();
  const auto& strides = instruction.view.strides;
  if (instruction.kind != Kind::position || std::ranges::count(strides, Dim(0)) != std::ssize(strides))
    return std::nullopt;
  return instruction.view.offset;
}

/// The one axis along which a position counts up by one, or -1.
int counted_axis(const Instruction& instruction) {
  const auto& strides = instruction.view.strides;
  const auto axis = std::ranges::find(strides, Dim(1));
  const bool counts = instruction.kind == Kind::position && axis != strides.end() &&
                      std::ranges::count(strides, Dim(0)) + 1 == std::ssize(strides);
  return counts ? static_cast<int>(axis - strides.begin()) : -1;
}

}  // namespace

std::optional<Padding> Padding::match(const Fused& fused) {
  if (fused.stores.size() != 1 || fused.reduced_rank != 0 || fused.shape.size() < 2) return std::nullopt;
  Padding padding;
  padding.to_ = fused.stores[0].view;
  const Instruction* value = &fused.instructions[fused.stores[0].value];
  if (value->kind == Kind::map && value->fn == Fn::select) {
    const Instruction& fill = fused.instructions[value->operands[2]];
    const int condition = value->operands[0];
    value = &fused.instructions[value->operands[1]];
    if (fill.kind != Kind::literal || fill.value.dtype() != padding.to_.dtype || value->guard != condition)
      return std::nullopt;
    std::memcpy(&padding.fill_, fill.value.data(), size_of(padding.to_.dtype));
  }
  padding.from_ = value->view;
  const bool matches = value->kind == Kind::load && value->index < 0 && value->guard >= 0 &&
                       padding.from_.dtype == padding.to_.dtype && padding.from_.strides.back() == 1 &&
                       padding.to_.strides.back() == 1 && padding.add_edges(fused, value->guard);
  return matches ? std::optional(padding) : std::nullopt;
}

bool Padding::add_edges(const Fused& fused, int condition) {
  const Instruction& test = fused.instructions[condition];
  if (test.kind != Kind::map) return false;
  if (test.fn == Fn::bit_and) return add_edges(fused, test.operands[0]) && add_edges(fused, test.operands[1]);
  if (test.fn != Fn::less && test.fn != Fn::less_equal) return false;
  // Either position < limit, or limit <= position.
  const bool is_end = test.fn == Fn::less;
  const Instruction& position = fused.instructions[test.operands[is_end ? 0 : 1]];
  const std::optional<Dim> limit = as_size(fused.instructions[test.operands[is_end ? 1 : 0]]);
  const int axis = counted_axis(position);
  if (!limit || axis < 0) return false;
  edges_.push_back({axis, *limit - position.view.offset, is_end});
  return true;
}

bool Padding::run(const Frame& frame) const {
  constexpr std::int64_t least_side = 16;
  constexpr std::int64_t elements_per_task = 1 << 15;
  const Extents shape = evaluate(to_.shape, frame.bindings);
  const int last = to_.rank() - 1;
  const std::int64_t columns = shape[last];
  std::int64_t rows = 1;
  for (int axis = 0; axis < last; ++axis) rows *= shape[axis];
  if (columns < least_side || rows < least_side) return false;

  Extents starts(shape.size(), 0);
  Extents ends = shape;
  for (const Edge& edge : edges_) {
    const std::int64_t at = std::clamp<std::int64_t>(frame(edge.position), 0, shape[edge.axis]);
    if (edge.is_end) ends[edge.axis] = std::min(ends[edge.axis], at);
    if (!edge.is_end) starts[edge.axis] = std::max(starts[edge.axis], at);
  }
  const Extents from_strides = evaluate(from_.strides, frame.bindings);
  const Extents to_strides = evaluate(to_.strides, frame.bindings);
  const std::int64_t start = starts[last];
  const std::int64_t length = ends[last] - start;
  with_word(size_of(to_.dtype), [&]<class Word>(Word fill) {
    std::memcpy(&fill, &fill_, sizeof fill);
    const Word* const from = frame.data<Word>(from_);
    Word* const to = frame.data<Word>(to_);
    parallel_for(rows, divide_up(elements_per_task, columns), [&](std::int64_t begin, std::int64_t end) {
      Extents position(last);
      for (std::int64_t axis = last - 1, rest = begin; axis >= 0; rest /= shape[axis--])
        position[axis] = rest % shape[axis];
      for (std::int64_t row = begin; row < end; ++row) {
        bool is_inside = length > 0;
        std::int64_t source = start;
        Word* out = to;
        for (int axis = 0; axis < last; ++axis) {
          is_inside = is_inside && position[axis] >= starts[axis] && position[axis] < ends[axis];
          source += position[axis] * from_strides[axis];
          out += position[axis] * to_strides[axis];
        }
        std::fill_n(out, is_inside ? start : columns, fill);
        if (is_inside) {
          std::memcpy(out + start, from + source, length * sizeof(Word));
          std::fill(out + start + length, out + columns, fill);
        }
        for (int axis = last - 1; axis >= 0 && ++position[axis] == shape[axis]; --axis) position[axis] = 0;
      }
    });
  });
  return true;
}

}  // namespace ingot::cpu
