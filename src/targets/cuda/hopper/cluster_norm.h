#pragma once

#include <vector>

#include "targets/gpu/providers/candidate.h"

namespace ingot::cuda {

/// For a loop that is a GroupNorm of a small channels-last tensor. None for any other.
std::vector<gpu::Candidate> cluster_norm_candidates(const gpu::StepRequest& request);

}  // namespace ingot::cuda
