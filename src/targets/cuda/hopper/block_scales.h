#pragma once

#include <vector>

#include "targets/gpu/providers/candidate.h"

namespace ingot::cuda {

/// For a MatMul of many rows by fp8 weights with a scale for each block, if it may round its activations.
std::vector<gpu::Candidate> block_scaled_candidates(const gpu::StepRequest& request);

}  // namespace ingot::cuda
