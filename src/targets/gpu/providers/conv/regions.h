#pragma once

#include <vector>

#include "schedule/region.h"
#include "targets/gpu/providers/candidate.h"

/// The portable kernels that keep a tile on the chip through several layers. They need mma.sync.
namespace ingot::gpu {

/// Each depthwise convolution with the 1 by 1 before it, and with the one after it or its channels' means.
std::vector<Region> separable_regions(const Dataflow& flow);
/// For one of those. Any other step gets none.
std::vector<Candidate> separable_candidates(const StepRequest& request);

/// Each narrow GEMM with the wide one or the loop that makes its input.
std::vector<Region> row_gemm_regions(const Dataflow& flow);
/// For one of those, or for a narrow GEMM alone. Any other step gets none.
std::vector<Candidate> row_gemm_candidates(const StepRequest& request);

}  // namespace ingot::gpu
