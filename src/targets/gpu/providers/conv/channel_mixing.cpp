#include "targets/gpu/providers/conv/channel_mixing.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <variant>
#include <vector>

#include "base/check.h"
#include "targets/gpu/codegen/kernel_text.h"
#include "weights/transforms.h"

namespace ingot::gpu {
namespace {

bool is_pointwise(const op::Conv& conv, const View& x) {
  for (std::size_t i = 0; i < conv.window.size(); ++i) {
    const WindowAxis& axis = conv.window[i];
    if (axis.size != 1 || axis.stride != 1 || axis.pad != 0 || axis.output != x.shape[i + 2]) return false;
  }
  return conv.groups == 1;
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
  const bool has_halves = x.dtype == DType::f16 || x.dtype == DType::bf16;
  const bool has_bytes = (x.dtype == DType::i8 || x.dtype == DType::u8) && result == DType::i32;
  if ((!has_halves && !has_bytes) || step.fused.is_paired || !schedule.is_constant(w) ||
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

View add_fragments(Schedule& schedule, const Weight& weights, int run, int step_bytes) {
  const auto element_bytes = static_cast<std::int64_t>(size_of(weights.dtype()));
  const std::int64_t step = step_bytes / element_bytes;
  const std::int64_t word = 4 / element_bytes;
  const std::int64_t group = std::int64_t{4} * run;
  const std::int64_t blocks = weights.shape()[0];
  const std::int64_t n = round_up(weights.shape()[1], group);
  const std::int64_t k = round_up(weights.shape()[2], step);
  // Column 2q + e of MMA j is column run * q + 2j + e of its group.
  Extents shape = {blocks, k / step, n / group, run / 2, 4, 2};
  Extents strides = {n * k, step, group * k, 2 * k, run * k, k};
  if (step_bytes == 32) {
    shape.insert(shape.end(), {4, 2, word});
    strides.insert(strides.end(), {word, 4 * word, 1});
  } else {
    shape.insert(shape.end() - 2, 4);
    strides.insert(strides.end() - 2, word);
    shape.insert(shape.end(), {4, word});
    strides.insert(strides.end(), {4 * word, 1});
  }
  return schedule.add_constant(zero_padded(weights, {blocks, n, k}).strided(shape, strides));
}

Weight in_blocks(const Weight& weights, std::int64_t block_n) {
  const std::int64_t blocks = divide_up(weights.shape()[0], block_n);
  const std::int64_t k = weights.shape()[1];
  return zero_padded(weights, {blocks * block_n, k}).reshaped({blocks, block_n, k});
}

}  // namespace ingot::gpu
