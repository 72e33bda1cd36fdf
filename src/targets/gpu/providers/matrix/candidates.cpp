#include <algorithm>
#include <iterator>

#include "targets/gpu/providers/conv/regions.h"
#include "targets/gpu/providers/matrix/families.h"
#include "targets/gpu/providers/matrix/mma.h"
#include "targets/gpu/providers/matrix/phases.h"
#include "targets/gpu/providers/triangles/triangles.h"

namespace ingot::gpu {
namespace {

std::vector<Candidate> tiled_candidates(const StepRequest& request) {
  std::vector<Candidate> candidates;
  add_tiled_candidates(request, as_gemm(request), candidates);
  return candidates;
}

/// Attention over 8-bit floats, as that of float16 copies, which hold the same values.
void add_widened_attention_candidates(const StepRequest& request, std::vector<Candidate>& candidates) {
  const auto wide = std::make_shared<Step>(Step{.op = request.step.op, .inputs = request.step.inputs});
  const auto add_halves = [&](const Shape& shape) {
    return request.schedule.add_scratch({DType::f16, shape}, row_major_order(4));
  };
  for (int i = 0; i < 3; ++i) wide->inputs[i] = add_halves(wide->inputs[i].shape);
  wide->outputs = {add_halves(request.step.fused.shape)};
  add_attention_candidates({request.schedule, *wide, request.chip, request.allow_tf32}, candidates);
  for (Candidate& candidate : candidates) {
    candidate.name += ", widened";
    candidate.microseconds += 4 * launch_microseconds;
    candidate.build = [request, wide, attend = candidate.build] {
      std::vector<Launch> launches;
      const auto add = [&](const std::vector<Launch>& more) {
        launches.insert(launches.end(), more.begin(), more.end());
      };
      for (int i = 0; i < 3; ++i)
        add(loop_launches(copy_loop(request.step.inputs[i], wide->inputs[i]), request.schedule,
                          request.chip));
      add(attend());
      add(loop_launches(standalone_epilogue(request.step.fused, wide->outputs[0]), request.schedule,
                        request.chip));
      return launches;
    };
  }
}

}  // namespace

std::vector<Candidate> matrix_candidates(const StepRequest& request) {
  std::vector<Candidate> candidates;
  if (!request.step.parts.empty()) {
    candidates = separable_candidates(request);
    return candidates.empty() ? row_gemm_candidates(request) : candidates;
  }
  const Op& op = request.step.op.value();
  if (blocked::takes(op)) return triangle_candidates(request);
  if (std::holds_alternative<op::PagedAttention>(op)) {
    add_paged_attention_candidates(request, candidates);
    return candidates;
  }
  if (std::holds_alternative<op::Attention>(op)) {
    const bool is_fp8 = size_of(request.step.inputs[0].dtype) == 1;
    (is_fp8 ? add_widened_attention_candidates : add_attention_candidates)(request, candidates);
    return candidates;
  }
  if (std::holds_alternative<op::Conv>(op)) add_depthwise_candidates(request, candidates);
  if (candidates.empty()) {
    const Gemm gemm = as_gemm(request);
    // A GEMV reads a GroupedMatMul's matrix again for each of its rows.
    if (!gemm.b.indexed || decide_less(gemm.batches, 2 * gemm.b.view.shape[0] + 8)) {
      add_gemv_candidates(request, gemm, candidates);
      if (gemm.b.encoding && has_few_rows(gemm)) add_mma_gemv_candidates(request, gemm, candidates);
    }
    add_tiled_candidates(request, gemm, candidates);
    std::ranges::move(row_gemm_candidates(request), std::back_inserter(candidates));
    add_phase_candidates(request, tiled_candidates, candidates);
  }
  return candidates;
}

}  // namespace ingot::gpu
