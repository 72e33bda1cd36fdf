#include "targets/gpu/matrix/families.h"

namespace ingot::gpu {

std::vector<Candidate> matrix_candidates(const StepRequest& request) {
  std::vector<Candidate> candidates;
  const Op& op = request.step.op.value();
  if (std::holds_alternative<op::Attention>(op)) {
    add_attention_candidates(request, candidates);
    return candidates;
  }
  if (std::holds_alternative<op::Conv>(op)) add_depthwise_candidates(request, candidates);
  if (candidates.empty()) {
    const Product product = as_product(request);
    add_matrix_vector_candidates(request, product, candidates);
    add_tiled_candidates(request, product, candidates);
  }
  return candidates;
}

}  // namespace ingot::gpu
