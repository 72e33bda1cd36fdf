#pragma once

#include <vector>

#include "targets/gpu/providers/candidate.h"

namespace ingot::cuda {

/// Offers kernels/hopper_lines.cuh, if the step is a convolution that it takes.
void add_line_candidates(const gpu::StepRequest& request, std::vector<gpu::Candidate>& candidates);

}  // namespace ingot::cuda
