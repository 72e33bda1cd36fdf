#pragma once

#include <vector>

#include "targets/gpu/candidate.h"
#include "targets/gpu/matrix/product.h"

namespace ingot::gpu {

/// Each appends what its kernel can do for the step. The tiled and attention kernels always can.
void add_tiled_candidates(const StepRequest& request, const Product& product,
                          std::vector<Candidate>& candidates);
void add_matrix_vector_candidates(const StepRequest& request, const Product& product,
                                  std::vector<Candidate>& candidates);
void add_depthwise_candidates(const StepRequest& request, std::vector<Candidate>& candidates);
void add_attention_candidates(const StepRequest& request, std::vector<Candidate>& candidates);

}  // namespace ingot::gpu
