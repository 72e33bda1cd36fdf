#pragma once

#include <span>
#include <vector>

#include "targets/gpu/device/gpu_device.h"
#include "weights/weight.h"

namespace ingot::gpu {

/// The device's dense copy of each weight, ready for every stream. Those that its WeightStore lacks are made
/// a few at a time, and streamed through pinned windows. With `isolate`, each is an allocation of its own.
std::vector<Allocation> resident_weights(GpuDevice& device, std::span<const Weight> weights, bool isolate);

}  // namespace ingot::gpu
