// Describes a matmul or a convolution as one batched GEMM, so that the tiled and GEMV providers need not tell
// them apart. A convolution is an implicit GEMM over its im2col matrix, unless it is pointwise and so a plain
// one.
#include "targets/gpu/providers/matrix/gemm.h"

#include <algorithm>
#include <numeric>

#include "base/check.h"

namespace ingot::gpu {
namespace {

std::vector<int> axis_range(int begin, int end) {
  std::vector<int> axes(end - begin);
  std::iota(axes.begin(), axes.end(), begin);
  return axes;
}

/// `view` is [batch..., positions, K].
Operand strided_operand(View view, const Schedule& schedule) {
  const int positions = view.rank() - 2;
  const int k_axis = view.rank() - 1;
  const int k_width = vector_width(view, k_axis, full_width(view.dtype));
  const int position_width = vector_width(view, positions, full_width(view.dtype));
  const bool positions_nearer =
      view.shape[positions] != 1 && view.strides[positions] != 0 &&
      std::abs(view.strides[positions].sample()) < std::abs(view.strides[k_axis].sample());
  Operand operand{.view = std::move(view)};
  operand.dtype = operand.view.dtype;
  operand.k_major = k_width > 1 || (position_width == 1 && !positions_nearer);
  operand.width = operand.k_major ? k_width : position_width;
  operand.constant = schedule.is_constant(operand.view);
  return operand;
}

/// Sets M, N, K and operand A of a MatMul or a MatMul4Bit. If every batch meets the same B, the batches fold
/// into M where the strides allow.
Gemm with_operand_a(const StepRequest& request, bool shared_b) {
  const View& a = request.step.inputs[0];
  const int rank = a.rank();
  const Dim batches = product(std::span(a.shape).first(rank - 2));
  const std::optional<View> flat =
      shared_b ? reshaped(a, {batches * a.shape[rank - 2], a.shape.back()}) : std::nullopt;
  const int batch_rank = flat ? 0 : rank - 2;
  Gemm result;
  result.a = strided_operand(flat.value_or(a), request.schedule);
  result.batches = flat ? 1 : batches;
  result.m = result.a.view.shape[batch_rank];
  result.k = a.shape.back();
  result.n = request.step.fused.shape.back();
  result.axes = {axis_range(0, batch_rank), axis_range(batch_rank, rank - 1), rank - 1};
  return result;
}

Gemm matmul_gemm(const StepRequest& request) {
  View b = request.step.inputs[1];
  const int batch_rank = b.rank() - 2;
  const bool shared = std::ranges::all_of(
      axis_range(0, batch_rank), [&](int axis) { return b.shape[axis] == 1 || b.strides[axis] == 0; });
  if (shared) {
    b.shape.erase(b.shape.begin(), b.shape.begin() + batch_rank);
    b.strides.erase(b.strides.begin(), b.strides.begin() + batch_rank);
  }
  std::swap(b.shape.back(), b.shape[b.rank() - 2]);
  std::swap(b.strides.back(), b.strides[b.rank() - 2]);
  Gemm result = with_operand_a(request, shared);
  result.b = strided_operand(b, request.schedule);
  return result;
}

Gemm four_bit_gemm(const StepRequest& request, const op::MatMul4Bit& op) {
  const std::vector<View>& inputs = request.step.inputs;
  Gemm result = with_operand_a(request, true);
  result.b = {.kind = Operand::Kind::four_bit, .view = inputs[1], .dtype = inputs[0].dtype};
  result.b.width = 2 * vector_width(inputs[1], 1, power_of_two_factor(op.group_size / 2, 16));
  result.b.constant = std::ranges::all_of(
      std::span(inputs).subspan(1), [&](const View& view) { return request.schedule.is_constant(view); });
  return result;
}

/// The input of a convolution that reads each pixel once and in order, as [groups, pixels, channels].
std::optional<View> as_pointwise(const op::Conv& conv, const View& x, const Dim& pixels) {
  for (std::size_t i = 0; i < conv.window.size(); ++i) {
    const WindowAxis& axis = conv.window[i];
    if (axis.size != 1 || axis.stride != 1 || axis.pad != 0 || axis.output != x.shape[i + 2])
      return std::nullopt;
  }
  const std::optional<View> flat =
      reshaped(transposed(x, channels_last_order(x.rank())), {pixels, x.shape[1]});
  if (!flat || conv.groups == 1) return flat;
  const Dim channels = floor_div(x.shape[1], conv.groups);
  return View{x.buffer, x.dtype, {conv.groups, pixels, channels}, {channels, flat->strides[0], 1}, x.offset};
}

Gemm conv_gemm(const StepRequest& request, const op::Conv& conv) {
  const View& x = request.step.inputs[0];
  const View& w = request.step.inputs[1];
  Gemm result;
  result.batches = conv.groups;
  result.grouped = conv.groups > 1;
  result.m = x.shape[0];
  for (const WindowAxis& axis : conv.window) result.m *= axis.output;
  result.n = floor_div(w.shape[0], conv.groups);
  result.k = product(std::span(w.shape).subspan(1));
  result.axes = {{}, axis_range(1, x.rank()), 1};
  result.axes.rows[0] = 0;

  View weights{w.buffer, w.dtype, {result.n, result.k}, {result.k, 1}, w.offset};
  if (result.grouped) {
    weights.shape.insert(weights.shape.begin(), conv.groups);
    weights.strides.insert(weights.strides.begin(), result.n * result.k);
  }
  result.b = strided_operand(weights, request.schedule);
  if (const std::optional<View> pointwise = as_pointwise(conv, x, result.m)) {
    result.a = strided_operand(*pointwise, request.schedule);
  } else {
    result.a = {.kind = Operand::Kind::im2col, .view = x, .dtype = x.dtype};
    result.a.width = vector_width(x, 1, power_of_two_factor(w.shape[1], full_width(x.dtype)));
    // L1 is small, and pays only where a few neighbouring taps fill a stage.
    const WindowAxis& last = conv.window.back();
    result.a.reread =
        request.chip.async_copies && last.size > last.stride && w.shape[1].sample() * size_of(x.dtype) <= 128;
    result.wide = !window_fits_32_bits(conv, x);
  }
  return result;
}

/// The offset of the matrix numbered `batch`, in a view of [batch..., positions, K].
std::string batch_offset_text(const View& view, KernelWriter& writer) {
  View batches = view;
  batches.shape.resize(view.rank() - 2);
  batches.strides.resize(view.rank() - 2);
  Shape shape = batches.shape;
  View* const views[] = {&batches};
  merge_axes(shape, views, {view.rank() - 2});
  std::string number = "batch";
  std::vector<std::string> terms;
  for (int axis = batches.rank() - 1; axis >= 0; --axis) {
    std::string coordinate = number;
    if (axis > 0) {
      const std::string divisor = writer.divisor(shape[axis]);
      coordinate = text("{}.remainder({})", divisor, number);
      number = text("{}.divide({})", divisor, number);
    }
    terms.push_back(text(" + {} * {}", coordinate, writer.argument(batches.strides[axis])));
  }
  return join(terms, "");
}

}  // namespace

Gemm as_gemm(const StepRequest& request) {
  const Op& op = request.step.op.value();
  const auto* conv = std::get_if<op::Conv>(&op);
  const auto* four_bit = std::get_if<op::MatMul4Bit>(&op);
  Gemm result = conv       ? conv_gemm(request, *conv)
                : four_bit ? four_bit_gemm(request, *four_bit)
                           : matmul_gemm(request);
  result.wide = result.wide || !fits_32_bits(result.a.view) || !fits_32_bits(result.b.view) ||
                !fits_32_bits(result.m) || !fits_32_bits(result.n * result.batches);
  return result;
}

DType accumulator_type(DType operand) {
  if (size_of(operand) == 8) return is_float(operand) ? DType::f64 : DType::i64;
  return is_float(operand) ? DType::f32 : DType::i32;
}

std::string access_text(std::string_view name, const Operand& operand, const Step& step) {
  if (operand.kind != Operand::Kind::im2col) {
    return struct_text(name,
                       {{"Type", operand.dtype}, {"width", operand.width}, {"k_major", operand.k_major}});
  }
  const auto& conv = std::get<op::Conv>(*step.op);
  return struct_text(name, {{"Type", operand.dtype},
                            {"width", operand.width},
                            {"k_major", true},
                            {"rank", static_cast<int>(conv.window.size())},
                            {"transposed", conv.transposed},
                            {"reread", operand.reread}});
}

std::string source_text(const Operand& operand, const Step& step, const IndexWriter& sizes) {
  KernelWriter& writer = sizes.writer();
  const View& view = operand.view;
  const std::string data = writer.pointer(view);
  switch (operand.kind) {
    case Operand::Kind::strided:
      return text("{{\n      .data = {}{},\n      .position_stride = {}, .k_stride = {}}}", data,
                  batch_offset_text(view, writer), sizes.index(view.strides[view.rank() - 2]),
                  sizes.index(view.strides.back()));
    case Operand::Kind::im2col: {
      const auto& conv = std::get<op::Conv>(*step.op);
      const Dim& channels = step.inputs[1].shape[1];
      return text("{{\n      .data = {}{}, .channels = {},\n      .window = {}}}", data,
                  conv.groups > 1 ? text(" + batch * {}", writer.argument(channels)) : "",
                  sizes.divisor(channels), sizes.window(conv, view));
    }
    case Operand::Kind::four_bit:
      return text("{{\n      .codes = {}, .scales = {}, .zeros = {},\n      .groups = {}, .group_size = {}}}",
                  data, writer.pointer(step.inputs[2]), writer.pointer(step.inputs[3]),
                  sizes.index(step.inputs[2].shape[1]),
                  sizes.divisor(std::get<op::MatMul4Bit>(*step.op).group_size));
  }
  INGOT_UNREACHABLE();
}

}  // namespace ingot::gpu
