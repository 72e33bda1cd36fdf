#pragma once

#include "compiler/target.h"
#include "targets/gpu/device/gpu_device.h"
#include "targets/gpu/device/weights.h"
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
  WeightStore weights;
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

/// Chooses and builds a candidate for each step.
std::vector<StepPlan> choose_candidates(Schedule& schedule, Session& session);

/// Uploads the constants that the plans name, and drops the schedule's copies.
std::unique_ptr<Executable> make_executable(std::shared_ptr<Session> session,
                                            std::unique_ptr<Schedule> schedule, std::vector<StepPlan> plans);

class GpuTarget final : public Target {
 public:
  GpuTarget(const std::shared_ptr<GpuDevice>& device, const Options& options, Counters& counters);
  /// For a device that is absent: its executables cannot run.
  GpuTarget(std::string platform, std::shared_ptr<const Toolchain> toolchain, const Options& options,
            Counters& counters);

  const std::shared_ptr<Session>& session() const { return session_; }

  std::string name() const override { return session_->platform; }
  std::string description() const override;
  std::shared_ptr<Device> device() const override { return session_->device; }
  GpuDevice* gpu_device() const override { return session_->device.get(); }
  TargetFeatures features() const override {
    return {.is_remote = true, .specialises_by_size = true, .alignment = 16};
  }
  std::optional<OptimizeGoals> goals() const override;
  std::unique_ptr<Executable> compile(std::shared_ptr<const Graph> graph) override;
  CacheEntries cache_entries() const override;
  void preload(const CacheEntries& entries) override;
  void wait_for_every_stream() override { session_->device->driver().drain(); }

 private:
  std::shared_ptr<Session> session_;
  std::atomic<int> schedules_dumped_ = 0;
};

}  // namespace ingot::gpu
