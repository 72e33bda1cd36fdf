#include <algorithm>

#include "targets/gpu/matrix/families.h"
#include "targets/gpu/matrix/phases.h"
#include "targets/gpu/triangles/triangles.h"

namespace ingot::gpu {
namespace {

/// Offers each tile that all of a transposed convolution's phases can take, so that they share a kernel.
void add_phase_candidates(const StepRequest& request, std::vector<Candidate>& candidates) {
  const auto phases =
      std::make_shared<const std::vector<Step>>(split_into_phases(request.step, request.schedule));
  std::vector<std::vector<Candidate>> by_phase;
  for (const Step& phase : *phases) {
    const StepRequest part{request.schedule, phase, request.chip, request.allow_tf32};
    add_tiled_candidates(part, as_product(part), by_phase.emplace_back());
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

}  // namespace

std::vector<Candidate> matrix_candidates(const StepRequest& request) {
  std::vector<Candidate> candidates;
  const Op& op = request.step.op.value();
  if (blocked::takes(op)) return triangle_candidates(request);
  if (std::holds_alternative<op::Attention>(op)) {
    add_attention_candidates(request, candidates);
    return candidates;
  }
  if (std::holds_alternative<op::Conv>(op)) add_depthwise_candidates(request, candidates);
  if (candidates.empty()) {
    const Product product = as_product(request);
    add_matrix_vector_candidates(request, product, candidates);
    add_tiled_candidates(request, product, candidates);
    add_phase_candidates(request, candidates);
  }
  return candidates;
}

}  // namespace ingot::gpu
