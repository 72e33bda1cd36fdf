#pragma once

#include <vector>

#include "targets/gpu/providers/candidate.h"

namespace ingot::cuda {

/// For an Attention of float32 that may not be rounded to tf32.
std::vector<gpu::Candidate> hopper_float_attention_candidates(const gpu::StepRequest& request);

}  // namespace ingot::cuda
