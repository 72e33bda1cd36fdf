#pragma once

#include "targets/gpu/session.h"

namespace ingot::gpu {

/// Links a schedule with its kernels: uploads the constants that the plans name, and drops the schedule's
/// copies.
std::unique_ptr<Executable> make_executable(std::shared_ptr<Session> session,
                                            std::unique_ptr<Schedule> schedule, std::vector<StepPlan> plans,
                                            std::span<const Weight> graph_weights = {});

}  // namespace ingot::gpu
