// Describes a matmul or a convolution as one batched GEMM, so that the tiled and GEMV providers need not tell
// them apart. A convolution is an implicit GEMM over its im2col matrix, unless it is pointwise and so a plain
// one.
#include "targets/gpu/providers/matrix/gemm.h"

#include <algorithm>
#include <numeric>

#include "base/check.h"
#include "ir/matmul.h"
#include "weights/transforms.h"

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

/// Sets M, N, K and operand A of a MatMul. If every batch meets the same B, the batches fold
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
  result.n = result_shape(request.step.fused).back();
  result.axes = {axis_range(0, batch_rank), axis_range(batch_rank, rank - 1), rank - 1};
  return result;
}

/// Operand B, from a view of [batch..., K, N].
Operand plain_weights(View b, const Schedule& schedule) {
  std::swap(b.shape.back(), b.shape[b.rank() - 2]);
  std::swap(b.strides.back(), b.strides[b.rank() - 2]);
  return strided_operand(std::move(b), schedule);
}

Operand encoded_weights(const StepRequest& request, const WeightEncoding& encoding) {
  const std::vector<View>& inputs = request.step.inputs;
  const int per_byte = codes_per_byte(encoding);
  Operand operand{
      .kind = Operand::Kind::encoded, .view = inputs[1], .dtype = inputs[0].dtype, .encoding = encoding};
  operand.width = per_byte * vector_width(inputs[1], inputs[1].rank() - 1,
                                          power_of_two_factor(encoding.group_k / per_byte, 16));
  operand.converted = request.chip.converts_codes && size_of(operand.dtype) == 2 && operand.width >= 2 &&
                      (encoding.code == DType::f4e2m1 || encoding.code == DType::f8e4m3fn);
  operand.constant =
      std::ranges::all_of(std::span(inputs).subspan(1, weight_operands(*request.step.op)),
                          [&](const View& view) { return request.schedule.is_constant(view); });
  return operand;
}

Gemm matmul_gemm(const StepRequest& request, const op::MatMul& op) {
  View b = request.step.inputs[1];
  const int batch_rank = b.rank() - 2;
  const bool shared = std::ranges::all_of(
      axis_range(0, batch_rank), [&](int axis) { return b.shape[axis] == 1 || b.strides[axis] == 0; });
  if (shared) {
    b.shape.erase(b.shape.begin(), b.shape.begin() + batch_rank);
    b.strides.erase(b.strides.begin(), b.strides.begin() + batch_rank);
  }
  Gemm result = with_operand_a(request, shared);
  result.b = op.encoding ? encoded_weights(request, *op.encoding) : plain_weights(b, request.schedule);
  return result;
}

Gemm grouped_gemm(const StepRequest& request, const op::GroupedMatMul& op) {
  View a = request.step.inputs[0];
  Gemm result{
      .batches = a.shape[0] * a.shape[1], .m = 1, .n = result_shape(request.step.fused)[2], .k = a.shape[2]};
  a.shape.insert(a.shape.begin() + 2, 1);
  a.strides.insert(a.strides.begin() + 2, 0);
  result.a = strided_operand(a, request.schedule);
  result.b = op.encoding ? encoded_weights(request, *op.encoding)
                         : plain_weights(request.step.inputs[1], request.schedule);
  result.b.indexed = true;
  // Which weights to read is not known before the PDL wait.
  result.b.constant = false;
  result.axes = {{0, 1}, {}, 2};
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

/// The address of a view of weights, or if they are indexed, of the matrix numbered `matrix`.
std::string weights_text(const View& view, bool indexed, KernelWriter& writer) {
  const std::string first = writer.pointer(view);
  return indexed ? text("{} + matrix * {}", first, writer.argument(view.strides[0])) : first;
}

std::string encoded_source_text(const Operand& operand, const Step& step, const IndexWriter& sizes) {
  const WeightEncoding& encoding = operand.encoding.value();
  const auto address = [&](int input) {
    return weights_text(step.inputs[input], operand.indexed, sizes.writer());
  };
  const std::vector<std::string> members = {
      ".codes = " + address(1),
      ".scales = " + address(2),
      ".zeros = " + (encoding.has_zeros ? address(3) : "nullptr"),
      ".bytes = " + sizes.index(step.inputs[1].shape.back()),
      ".groups = " + sizes.index(step.inputs[2].shape.back()),
      ".group_k = " + sizes.divisor(encoding.group_k),
      ".group_n = " + (encoding.group_n > 1 ? sizes.divisor(encoding.group_n) : "{}")};
  return text("{{\n      {}}}", join(members, ",\n      "));
}

}  // namespace

void interleave_codes(Schedule& schedule) {
  constexpr std::int64_t run = 32;
  for (Step& step : schedule.steps) {
    const WeightEncoding* encoding = step.op ? weight_encoding(*step.op) : nullptr;
    if (encoding == nullptr || bits_of(encoding->code) != 4 || size_of(step.inputs[0].dtype) != 2) continue;
    View& codes = step.inputs[1];
    if (!schedule.is_constant(codes) || !is_static(codes.shape) || !codes.offset.is_constant() ||
        encoding->group_k % run != 0 || step.inputs[0].shape.back().known_divisor() % run != 0 ||
        codes.shape.back().sample() % (run / 2) != 0) {
      continue;
    }
    codes = schedule.add_constant(with_interleaved_codes(schedule.weight(codes)));
    step.has_interleaved_codes = true;
  }
}

Gemm as_gemm(const StepRequest& request) {
  const Op& op = request.step.op.value();
  const auto* conv = std::get_if<op::Conv>(&op);
  const auto* grouped = std::get_if<op::GroupedMatMul>(&op);
  Gemm result = conv      ? conv_gemm(request, *conv)
                : grouped ? grouped_gemm(request, *grouped)
                          : matmul_gemm(request, std::get<op::MatMul>(op));
  if (const std::optional<WeightEncoding>& encoding = result.b.encoding)
    result.wide = !fits_32_bits(std::max(encoding->group_k, encoding->group_n));
  result.wide = result.wide || !fits_32_bits(result.a.view) || !fits_32_bits(result.b.view) ||
                !fits_32_bits(result.m) || !fits_32_bits(result.n * result.batches);
  return result;
}

bool has_few_rows(const Gemm& gemm) {
  constexpr std::int64_t most_rows = 64;
  return !decide_less(most_rows, gemm.m);
}

double weight_bytes(const Gemm& gemm) {
  const auto weights = static_cast<double>((gemm.batches * gemm.n * gemm.k).sample());
  const std::optional<WeightEncoding>& encoding = gemm.b.encoding;
  if (!encoding) return weights * static_cast<double>(size_of(gemm.b.dtype));
  const double group = static_cast<double>(encoding->group_k) * static_cast<double>(encoding->group_n);
  const auto group_bytes = static_cast<double>(size_of(encoding->scale) * (encoding->has_zeros ? 2 : 1));
  return weights * (bits_of(encoding->code) / 8.0 + group_bytes / group);
}

DType accumulator_type(DType operand) {
  if (size_of(operand) == 8) return is_float(operand) ? DType::f64 : DType::i64;
  return is_float(operand) ? DType::f32 : DType::i32;
}

std::string access_text(std::string_view name, const Operand& operand, const Step& step) {
  if (const std::optional<WeightEncoding>& encoding = operand.encoding) {
    std::vector<Setting> settings = {{"Type", operand.dtype},
                                     {"width", operand.width},
                                     {"k_major", true},
                                     {"Code", encoding->code},
                                     {"bits", bits_of(encoding->code)},
                                     {"Scale", encoding->scale},
                                     {"has_zeros", encoding->has_zeros},
                                     {"zero", encoding->zero},
                                     {"share_groups", encoding->group_n > 1},
                                     {"interleaved", step.has_interleaved_codes}};
    if (operand.converted) settings.emplace_back("converts", true);
    return struct_text(name, settings);
  }
  std::vector<Setting> settings = {
      {"Type", operand.dtype}, {"width", operand.width}, {"k_major", operand.k_major}};
  if (operand.kind == Operand::Kind::im2col) {
    const auto& conv = std::get<op::Conv>(*step.op);
    settings.insert(settings.end(), {{"rank", static_cast<int>(conv.window.size())},
                                     {"transposed", conv.transposed},
                                     {"reread", operand.reread}});
  }
  if (operand.buffered) settings.emplace_back("buffered", true);
  return struct_text(name, settings);
}

std::string source_text(const Operand& operand, const Step& step, const IndexWriter& sizes) {
  KernelWriter& writer = sizes.writer();
  const View& view = operand.view;
  if (operand.encoding) return encoded_source_text(operand, step, sizes);
  const std::string data = weights_text(view, operand.indexed, writer);
  switch (operand.kind) {
    case Operand::Kind::strided:
      return text("{{\n      .data = {}{},\n      .position_stride = {}, .k_stride = {}}}", data,
                  operand.indexed ? "" : batch_offset_text(view, writer),
                  sizes.index(view.strides[view.rank() - 2]), sizes.index(view.strides.back()));
    case Operand::Kind::im2col: {
      const auto& conv = std::get<op::Conv>(*step.op);
      const Dim& channels = step.inputs[1].shape[1];
      return text("{{\n      .data = {}{}, .channels = {},\n      .window = {}}}", data,
                  conv.groups > 1 ? text(" + batch * {}", writer.argument(channels)) : "",
                  sizes.divisor(channels), sizes.window(conv, view));
    }
    case Operand::Kind::gathered:
      return text(
          "{{\n      .data = {}, .order = {}, .slots = {},\n      .m_stride = {}, .slot_stride = {}}}", data,
          writer.pointer(operand.order), writer.divisor(view.shape[1]), sizes.index(view.strides[0]),
          sizes.index(view.strides[1]));
    case Operand::Kind::encoded: break;
  }
  INGOT_UNREACHABLE();
}

}  // namespace ingot::gpu
