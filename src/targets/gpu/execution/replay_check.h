#pragma once

#include "compiler/target.h"
#include "targets/gpu/device/gpu_device.h"

namespace ingot::gpu {

/// Runs a call both ways, and says where the replay's outputs first differ from the eager ones: by more than
/// `tolerance` for floats, where NaNs in the same places agree, and at all for the rest. Empty if nowhere.
std::string compare_replay(GpuDevice& device, const Call& call, double tolerance,
                           const std::function<void()>& run_eagerly, const std::function<void()>& replay);

}  // namespace ingot::gpu
