#pragma once

#include <vector>

#include "targets/gpu/providers/candidate.h"

namespace ingot::gpu {

/// Whether the chip has a persistent kernel for the layer, and that beats a loop. It may record guards.
bool has_recurrent_kernel(const op::Recurrent& layer, const TensorType& state, const Chip& chip);

/// For a Recurrent step: teams of one block, and those of a cooperative launch. There are some if
/// `has_recurrent_kernel`.
std::vector<Candidate> recurrent_candidates(const StepRequest& request);
/// The teams that are clusters, for a chip that has them.
std::vector<Candidate> clustered_recurrent_candidates(const StepRequest& request);

}  // namespace ingot::gpu
