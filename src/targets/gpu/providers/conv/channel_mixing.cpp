#include "targets/gpu/providers/conv/channel_mixing.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <variant>
#include <vector>

#include "targets/gpu/codegen/kernel_text.h"

namespace ingot::gpu {
namespace {

bool is_pointwise(const op::Conv& conv, const View& x) {
  for (std::size_t i = 0; i < conv.window.size(); ++i) {
    const WindowAxis& axis = conv.window[i];
    if (axis.size != 1 || axis.stride != 1 || axis.pad != 0 || axis.output != x.shape[i + 2]) return false;
  }
  return conv.groups == 1;
}

/// The loads whose addresses need no other instruction, and that differ between rows or do not.
std::vector<View> plain_loads(const Fused& epilogue, const MatrixAxes& axes, bool differ) {
  std::vector<View> views;
  for (const Instruction& instruction : epilogue.instructions) {
    if (instruction.kind != Instruction::Kind::load || !reads_of(instruction).empty()) continue;
    const View& view = instruction.view;
    const auto moves = [&](int axis) { return view.shape[axis] != 1 && view.strides[axis] != 0; };
    if (std::ranges::any_of(axes.rows, moves) == differ) views.push_back(view);
  }
  return views;
}

}  // namespace

std::optional<ChannelMixing> ChannelMixing::of(const Step& step, const Schedule& schedule) {
  const auto* conv = step.op ? std::get_if<op::Conv>(&*step.op) : nullptr;
  const auto* matmul = step.op ? std::get_if<op::MatMul>(&*step.op) : nullptr;
  if (conv != nullptr ? !is_pointwise(*conv, step.inputs[0])
                      : matmul == nullptr || matmul->encoding || step.inputs[1].rank() != 2) {
    return std::nullopt;
  }
  const View& x = step.inputs[0];
  const View& w = step.inputs[1];
  const DType result = conv != nullptr ? conv->result : matmul->result;
  if (!has_narrow_operands(x.dtype, result) || step.fused.is_paired || !schedule.is_constant(w) ||
      !is_static(w.shape) || !is_static(w.strides) || !w.offset.is_constant()) {
    return std::nullopt;
  }
  ChannelMixing mixing;
  mixing.axes = conv != nullptr ? pixel_axes(x.rank())
                                : MatrixAxes{.rows = row_major_order(x.rank() - 1), .column = x.rank() - 1};
  const std::optional<View> rows = as_rows(x, mixing.axes);
  if (!rows) return std::nullopt;
  mixing.rows = *rows;
  mixing.weights = conv != nullptr
                       ? View{w.buffer, w.dtype, {w.shape[0], w.shape[1]}, {w.strides[0], 1}, w.offset}
                       : transposed(w, std::array{1, 0});
  mixing.n = mixing.weights.shape[0].sample();
  mixing.k = mixing.weights.shape[1].sample();
  return mixing;
}

bool has_narrow_operands(DType operand, DType result) {
  return operand == DType::f16 || operand == DType::bf16 ||
         ((operand == DType::i8 || operand == DType::u8) && result == DType::i32);
}

MatrixAxes pixel_axes(int rank) {
  AxisOrder order = channels_last_order(rank);
  order.pop_back();
  return {.rows = order, .column = 1};
}

std::optional<View> as_rows(const View& view, const MatrixAxes& axes) {
  AxisOrder order = axes.rows;
  order.push_back(axes.column);
  const View ordered = transposed(view, order);
  const Dim count = product(std::span(ordered.shape).first(axes.rows.size()));
  const std::optional<View> rows = reshaped(ordered, {count, ordered.shape.back()});
  const int width = full_width(view.dtype);
  return rows && vector_width(*rows, 1, width) == width ? rows : std::nullopt;
}

std::optional<int> store_of(const Fused& epilogue, const MatrixAxes& axes, const View& rows) {
  for (int i = 0; i < std::ssize(epilogue.stores); ++i) {
    const View& view = epilogue.stores[i].view;
    if (view.buffer == rows.buffer && as_rows(view, axes) == rows) return i;
  }
  return std::nullopt;
}

bool has_lookups(const Fused& epilogue) {
  return std::ranges::any_of(epilogue.instructions,
                             [](const Instruction& instruction) { return instruction.index >= 0; });
}

std::vector<View> row_inputs(const Fused& epilogue, const MatrixAxes& axes) {
  return plain_loads(epilogue, axes, true);
}

bool has_constant_columns(const Fused& epilogue, const MatrixAxes& axes, const Schedule& schedule) {
  return std::ranges::all_of(plain_loads(epilogue, axes, false),
                             [&](const View& view) { return schedule.is_constant(view); });
}

bool loads_from(const Fused& epilogue, const Step& earlier) {
  const std::vector<const View*> written = writes_of(earlier);
  return std::ranges::any_of(epilogue.instructions, [&](const Instruction& instruction) {
    return instruction.kind == Instruction::Kind::load &&
           std::ranges::count(written, instruction.view.buffer, &View::buffer) > 0;
  });
}

bool is_private(const Step& region, int buffer) {
  return std::ranges::count(region.private_buffers, buffer) > 0;
}

}  // namespace ingot::gpu
