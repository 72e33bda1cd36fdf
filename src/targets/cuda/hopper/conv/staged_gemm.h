#pragma once

#include <vector>

#include "schedule/region.h"
#include "targets/gpu/providers/candidate.h"

namespace ingot::cuda {

/// Each GEMM or convolution with a narrow GEMM of its results. Those that keep the most on the chip come
/// first.
std::vector<Region> staged_gemm_regions(const Dataflow& flow);

/// For one of those, or for a GEMM or a convolution alone. Any other step gets none.
std::vector<gpu::Candidate> staged_gemm_candidates(const gpu::StepRequest& request);

}  // namespace ingot::cuda
