#pragma once

#include "compiler/target.h"
#include "targets/gpu/device/gpu_device.h"
#include "targets/gpu/execution/bound_launch.h"
#include "targets/gpu/settings.h"

namespace ingot::gpu {

/// What one target's executables share. Each of them keeps it alive.
struct Session {
  Session(std::string platform, std::shared_ptr<const Toolchain> toolchain, std::shared_ptr<GpuDevice> device,
          const Options& options, Counters& counters);

  const Chip& chip() const { return planned_chip; }
  bool uses_pdl() const { return settings.pdl && chip().pdl; }

  const std::string platform;
  const Options options;
  Counters& counters;
  const Settings settings;
  /// Null when compiling for a device that is absent.
  const std::shared_ptr<GpuDevice> device;
  KernelCache kernels;
  /// The portable one first.
  std::vector<std::shared_ptr<const KernelProvider>> providers;
  /// The toolchain's chip. Without a compiler it takes a saved program's size and rates, which leads the cost
  /// model to the kernels that were saved.
  Chip planned_chip = kernels.toolchain().chip();

  /// Held while a schedule's candidates are chosen.
  std::mutex choosing;
  /// The name of the candidate that won, by tuning key.
  std::map<std::string, std::string> winners;
};

/// How one step runs.
struct StepPlan {
  /// The name of the candidate that was chosen.
  std::string candidate;
  std::vector<ReadyLaunch> launches;
};

}  // namespace ingot::gpu
