#pragma once

#include <vector>

#include "targets/gpu/providers/candidate.h"

namespace ingot::gpu {

/// Offers a transposed convolution as ordinary ones, which multiply nothing in vain: each computes the
/// outputs with one remainder modulo the strides, from the taps that reach them. There is a candidate for
/// each name that `offers` has for all these phases, so that they share a kernel. Any other step gets none.
void add_phase_candidates(const StepRequest& request, std::vector<Candidate> (*offers)(const StepRequest&),
                          std::vector<Candidate>& candidates);

}  // namespace ingot::gpu
