#pragma once

#include "targets/cuda/hopper/results.h"

namespace ingot::cuda {

/// Adds the tilings of kernels/hopper_patches.cuh that suit the problem.
void add_patch_candidates(const gpu::StepRequest& request, const GemmProblem& problem,
                          const PackedWeights& weights, std::vector<gpu::Candidate>& candidates);
/// The same for a convolution of several groups, which no other kernel here takes in two dimensions.
void add_grouped_patch_candidates(const gpu::StepRequest& request, std::vector<gpu::Candidate>& candidates);

}  // namespace ingot::cuda
