#pragma once

#include <vector>

#include "targets/gpu/providers/candidate.h"
#include "targets/gpu/providers/matrix/gemm.h"

namespace ingot::gpu {

/// Each appends what its kernel can do for the step. The tiled and attention kernels always can.
void add_tiled_candidates(const StepRequest& request, const Gemm& gemm, std::vector<Candidate>& candidates);
void add_gemv_candidates(const StepRequest& request, const Gemm& gemm, std::vector<Candidate>& candidates);
void add_depthwise_candidates(const StepRequest& request, std::vector<Candidate>& candidates);
void add_attention_candidates(const StepRequest& request, std::vector<Candidate>& candidates);
void add_paged_attention_candidates(const StepRequest& request, std::vector<Candidate>& candidates);

}  // namespace ingot::gpu
