#include <algorithm>

#include "targets/gpu/providers/matrix/families.h"
#include "targets/gpu/providers/matrix/mma.h"
#include "targets/gpu/providers/matrix/phases.h"
#include "targets/gpu/providers/triangles/triangles.h"

namespace ingot::gpu {
namespace {

/// Offers each tile that all of a transposed convolution's phases can take, so that they share a kernel.
void add_phase_candidates(const StepRequest& request, std::vector<Candidate>& candidates) {
  const auto phases =
      std::make_shared<const std::vector<Step>>(split_into_phases(request.step, request.schedule));
  std::vector<std::vector<Candidate>> by_phase;
  for (const Step& phase : *phases) {
    const StepRequest part{request.schedule, phase, request.chip, request.allow_tf32};
    add_tiled_candidates(part, as_gemm(part), by_phase.emplace_back());
  }
  if (by_phase.empty()) return;
  for (const Candidate& first : by_phase.front()) {
    std::vector<Candidate> parts;
    double microseconds = 0;
    for (const std::vector<Candidate>& choices : by_phase) {
      const auto same = std::ranges::find(choices, first.name, &Candidate::name);
      if (same == choices.end()) break;
      parts.push_back(*same);
      microseconds += same->microseconds;
    }
    if (parts.size() < by_phase.size()) continue;
    // The parts refer to `phases`, which this keeps alive.
    const auto build = [phases, parts] {
      std::vector<Launch> launches;
      for (const Candidate& part : parts) launches.push_back(std::move(part.build().front()));
      return launches;
    };
    candidates.push_back({.name = first.name + ", in phases", .microseconds = microseconds, .build = build});
  }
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
    add_phase_candidates(request, candidates);
  }
  return candidates;
}

}  // namespace ingot::gpu
