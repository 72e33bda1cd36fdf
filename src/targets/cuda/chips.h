#pragma once

#include <string_view>

#include "targets/gpu/device/chip.h"

namespace ingot::cuda {

/// A typical chip of an architecture such as "sm_90". Throws an OptionError that lists the known ones.
gpu::Chip chip_named(std::string_view architecture);

/// What is known of the chips of a compute capability, such as 90; for an unknown one, of the nearest before
/// it. Throws a DeviceError if they are too old.
gpu::Chip chip_of_capability(int capability);

}  // namespace ingot::cuda
