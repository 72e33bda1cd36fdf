#pragma once

#include "plan/target.h"

namespace ingot {

/// Whether the machine has an AMD GPU that Ingot can use, with ROCm and a compiler.
bool has_hip_device();

/// `options.target` names a chip, as "hip:gfx942" does, to compile without a device. Otherwise this opens GPU
/// number `options.device`, or throws a DeviceError that says what is missing. The first use of a chip, a
/// ROCm and a compiler tests the matrix instructions, and does without them if they fail.
std::unique_ptr<Target> make_hip_target(const Options& options, Counters& counters);

}  // namespace ingot
