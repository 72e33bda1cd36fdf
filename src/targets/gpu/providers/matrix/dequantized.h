#pragma once

#include <vector>

#include "targets/gpu/providers/provider.h"

namespace ingot::gpu {

/// For a MatMul of many rows by encoded weights: each of the provider's ways to run a plain one, after a
/// kernel that dequantizes the weights into scratch. Nothing for any other step.
std::vector<Candidate> dequantized_candidates(const StepRequest& request, const KernelProvider& provider);

}  // namespace ingot::gpu
