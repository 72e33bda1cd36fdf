#pragma once

#include <vector>

#include "targets/gpu/providers/candidate.h"

namespace ingot::gpu {

/// For an EmbeddingBag, or one of `bag_regions`.
std::vector<Candidate> bag_candidates(const StepRequest& request);

}  // namespace ingot::gpu
