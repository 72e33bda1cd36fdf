#pragma once

#include "targets/sim/guarded_memory.h"
#include "targets/sim/host_toolchain.h"

namespace ingot::sim {

/// What loaded kernels call into.
SimulatedMachine& machine();

/// All the simulated devices' memory.
GuardedMemory& device_memory();

/// Runs a kernel to its end, one block at a time, with its threads as fibers. The order of blocks, waves and
/// lanes follows from `seed`, and each wave runs as far ahead of the others as barriers let it. A bad access
/// or a misused barrier throws a DeviceError. Launches from different threads take turns.
void run_grid(const gpu::KernelStart& kernel, int wave_size, std::uint64_t seed);

}  // namespace ingot::sim
