#pragma once

#include "compiler/target.h"

namespace ingot {

/// Throws a DeviceError if there is no driver, or no GPU.
int count_cuda_devices();
/// Throws a DeviceError unless Ingot can compile for this GPU. It leaves no context there.
void require_cuda_device(int ordinal);

/// `options.target` names a chip, as "cuda:sm_90" does, to compile without a device. Otherwise this opens GPU
/// number `options.device`, or throws a DeviceError that says what is missing.
std::unique_ptr<Target> make_cuda_target(const Options& options, Counters& counters);

}  // namespace ingot
