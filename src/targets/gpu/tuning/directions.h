#pragma once

#include <span>

#include "targets/gpu/session.h"

namespace ingot::gpu {

/// Has each step that can run backwards start where the last step to touch its operands ended. That part is
/// still in the cache, whereas a tensor larger than the cache that is walked twice in one direction never is.
void alternate_directions(const Schedule& schedule, std::span<StepPlan> plans);

}  // namespace ingot::gpu
