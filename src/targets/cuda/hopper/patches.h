#pragma once

#include "targets/cuda/hopper/matrix_problem.h"

namespace ingot::cuda {

/// Adds the tilings of kernels/hopper_patches.cuh that suit the problem. `packed_weights` gives the result of
/// `add_packed_weights`.
void add_patch_candidates(const gpu::StepRequest& request, const MatrixProblem& problem,
                          const std::function<View()>& packed_weights,
                          std::vector<gpu::Candidate>& candidates);

}  // namespace ingot::cuda
