#pragma once

#include <map>
#include <mutex>

#include "targets/gpu/device/gpu_device.h"

namespace ingot::gpu {

/// Dense device copies of host tensors of any strides, ready for every stream. They share one allocation
/// unless `isolate` is set.
std::vector<Allocation> upload(GpuDevice& device, const std::vector<Tensor>& tensors, bool isolate);

/// Uploads each distinct constant once, for as long as anything holds it. Safe from many threads.
class WeightStore {
 public:
  /// As `upload`.
  std::vector<Allocation> get(GpuDevice& device, const std::vector<Tensor>& tensors, bool isolate);

 private:
  std::mutex mutex_;
  std::map<std::string, std::weak_ptr<void>> by_content_;
};

}  // namespace ingot::gpu
