#pragma once

#include <span>

#include "targets/gpu/session.h"

namespace ingot::gpu {

/// A short step spends much of its time waiting for its weights, and memory is idle as the step before it
/// ends. So each kernel that can is told to bring the next weights that will be read into the cache.
void prefetch_later_weights(const Schedule& schedule, std::span<StepPlan> plans);

}  // namespace ingot::gpu
