#pragma once

#include "targets/gpu/session.h"

namespace ingot::gpu {

/// Chooses and builds a way to run each step, from the session's providers. Each region that wins becomes one
/// step of the schedule.
std::vector<StepPlan> select_kernels(Schedule& schedule, Session& session);

}  // namespace ingot::gpu
