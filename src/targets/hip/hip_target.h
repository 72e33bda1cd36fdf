#pragma once

#include "compiler/target.h"

namespace ingot {

/// Throws a DeviceError if there is no ROCm, or no GPU.
int count_hip_devices();
/// Throws a DeviceError unless Ingot can compile for this GPU. It starts nothing there.
void require_hip_device(int ordinal);

/// `options.target` names a chip, as "hip:gfx942" does, to compile without a device. Otherwise this opens GPU
/// number `options.device`, or throws a DeviceError that says what is missing. The first use of a chip, a
/// ROCm and a compiler tests the matrix instructions, and does without them if they fail.
std::unique_ptr<Target> make_hip_target(const Options& options, Counters& counters);

}  // namespace ingot
