#pragma once

#include <vector>

#include "schedule/region.h"
#include "targets/gpu/providers/candidate.h"

namespace ingot::cuda {

/// Each narrow convolution with the one that alone reads its results.
std::vector<Region> conv_pair_regions(const Dataflow& flow);

/// For one of those. Any other step gets none.
std::vector<gpu::Candidate> conv_pair_candidates(const gpu::StepRequest& request);

}  // namespace ingot::cuda
