// A matmul as a call of cuBLASLt or hipBLASLt. Their matrices are column-major, and so the transposes of
// row-major ones: the library computes c' = b' a'. A bias, a residual and ReLU are fused; any other epilogue
// is a generated loop after the call.
#include "targets/gpu/providers/library_gemm.h"

#include <cstdint>
#include <numeric>
#include <optional>
#include <span>
#include <utility>
#include <variant>
#include <vector>

#include "base/check.h"
#include "targets/gpu/providers/library_step.h"

namespace ingot::gpu {
namespace {

/// With one set of weights, all the batch's rows make one matrix. Nothing if the strides do not allow it.
std::optional<BlasMatrices> as_matrices(const View& view, bool rows_merge) {
  const std::span<const Dim> shape = view.shape;
  const Dim rows = rows_merge ? product(shape.first(shape.size() - 1)) : shape[shape.size() - 2];
  const Dim batch = rows_merge ? 1 : product(shape.first(shape.size() - 2));
  const std::optional<View> flat = reshaped(view, {batch, rows, shape.back()});
  if (!flat) return std::nullopt;
  const Extents sizes = samples(flat->shape);
  const Extents strides = samples(flat->strides);
  for (const int fast : {2, 1}) {
    const int slow = 3 - fast;
    const std::int64_t leading = sizes[slow] == 1 ? sizes[fast] : strides[slow];
    const std::int64_t batch_stride = sizes[0] == 1 ? 0 : strides[0];
    if ((sizes[fast] != 1 && strides[fast] != 1) || leading < sizes[fast] || batch_stride < 0) continue;
    const auto element = static_cast<std::int64_t>(size_of(view.dtype));
    const auto alignment = static_cast<std::uint32_t>(std::gcd(alignment_of(*flat), leading * element));
    return BlasMatrices{view.dtype, sizes[fast],  sizes[slow], leading,
                        sizes[0],   batch_stride, fast == 1,   alignment};
  }
  return std::nullopt;
}

std::vector<Launch> build_gemm(const StepRequest& request, const BlasLibrary& blas, int rank) {
  const Step& step = request.step;
  const DType result = std::get<op::MatMul>(*step.op).result;
  const bool rows_merge = step.inputs[1].rank() == 2;
  const auto is_operand = [&](const View& view) { return as_matrices(view, rows_merge).has_value(); };
  const auto is_result = [&](const View& view) {
    return is_operand(view) && !as_matrices(view, rows_merge)->is_transposed;
  };
  const AxisOrder order = row_major_order(step.inputs[0].rank());

  LibraryStep library(request);
  const View a = library.input(step.inputs[0], is_operand, order);
  const View b = library.input(step.inputs[1], is_operand, row_major_order(step.inputs[1].rank()));
  std::optional<LibraryEpilogue> epilogue = as_library_epilogue(request, a.rank() - 1);
  const bool is_built_in =
      epilogue && (epilogue->output.dtype == result || epilogue->output.dtype == a.dtype) &&
      bits_of(epilogue->output.dtype) > 8 && library.is_usable(epilogue->output, is_result) &&
      (!epilogue->residual || library.is_usable(*epilogue->residual, is_result)) &&
      (is_float(result) || only_stores_result(step.fused));
  if (!is_built_in) epilogue = {.output = library.results(result, order)};

  const View c = epilogue->residual.value_or(epilogue->output);
  const auto matrices = [&](const View& view) { return as_matrices(view, rows_merge).value(); };
  BlasCall call =
      blas.prepare({.matrices = {matrices(b), matrices(a), matrices(c), matrices(epilogue->output)},
                    .has_residual = epilogue->residual.has_value(),
                    .has_bias = epilogue->bias.has_value(),
                    .relu = epilogue->relu,
                    .allow_tf32 = request.allow_tf32},
                   rank);
  const View workspace = library.workspace(call.workspace_bytes);
  return library.finish(blas.function,
                        {b, a, c, epilogue->output, epilogue->bias.value_or(View()), workspace},
                        std::move(call.run));
}

}  // namespace

DType BlasGemm::scale_type() const {
  const DType operands = matrices[0].dtype;
  return operands == DType::f64 ? DType::f64 : operands == DType::i8 ? DType::i32 : DType::f32;
}

std::vector<Candidate> blas_candidates(const StepRequest& request, const BlasLibrary& library) {
  const Step& step = request.step;
  const auto* matmul = step.op ? std::get_if<op::MatMul>(&*step.op) : nullptr;
  if (matmul == nullptr || matmul->encoding || !has_static_views(step)) return {};
  const DType type = step.inputs[0].dtype;
  if (type != step.inputs[1].dtype || !library.takes(type) || !library.takes(matmul->result)) return {};
  if (!suits_a_library(step)) return {};
  std::vector<Candidate> candidates;
  for (int rank = 0; rank < blas_algorithm_count; ++rank) {
    candidates.push_back({.name = text("{} {}", library.name, rank),
                          .family = KernelFamily::vendor,
                          .build = [request, library, rank] { return build_gemm(request, library, rank); }});
  }
  return candidates;
}

}  // namespace ingot::gpu
