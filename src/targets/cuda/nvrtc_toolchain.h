#pragma once

#include "targets/gpu/device/driver.h"

namespace ingot::cuda {

/// Builds cubins with NVRTC. Throws a DeviceError if that library is absent.
std::shared_ptr<const gpu::Toolchain> make_nvrtc_toolchain(gpu::Chip chip);

}  // namespace ingot::cuda
