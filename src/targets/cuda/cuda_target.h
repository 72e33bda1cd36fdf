#pragma once

#include "plan/target.h"

namespace ingot {

/// Whether the machine has an NVIDIA GPU that Ingot can use, with its driver and NVRTC.
bool has_cuda_device();

/// `options.target` names a chip, as "cuda:sm_90" does, to compile without a device. Otherwise this opens GPU
/// number `options.device`, or throws a DeviceError that says what is missing.
std::unique_ptr<Target> make_cuda_target(const Options& options, Counters& counters);

}  // namespace ingot
