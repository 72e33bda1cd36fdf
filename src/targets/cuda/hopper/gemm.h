#pragma once

#include <vector>

#include "targets/cuda/hopper/gemm_tiles.h"
#include "targets/cuda/hopper/results.h"

namespace ingot::cuda {

/// kernels/hopper_gemm.cuh in each of these tilings that can load the weights.
std::vector<gpu::Candidate> gemm_candidates(const gpu::StepRequest& request, const GemmProblem& problem,
                                            const PackedWeights& weights,
                                            const std::vector<GemmTiling>& tilings);

}  // namespace ingot::cuda
