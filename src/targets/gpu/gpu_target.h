#pragma once

#include <atomic>

#include "targets/gpu/session.h"

namespace ingot::gpu {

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
  bool takes_recurrent(const op::Recurrent& layer, const TensorType& state) const override;
  std::unique_ptr<Executable> compile(std::shared_ptr<const Graph> graph) override;
  CacheEntries cache_entries() const override;
  void preload(const CacheEntries& entries) override;

 private:
  std::shared_ptr<Session> session_;
  std::atomic<int> schedules_dumped_ = 0;
};

}  // namespace ingot::gpu
