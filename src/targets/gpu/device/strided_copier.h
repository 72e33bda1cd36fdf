#pragma once

#include <list>

#include "targets/gpu/execution/bound_launch.h"

namespace ingot::gpu {

/// Copies between device tensors of any strides. Sizes and strides are symbols, so a few kernels serve all
/// shapes. Safe from many threads.
class StridedCopier {
 public:
  explicit StridedCopier(Driver& driver);

  void copy(const Tensor& from, const Tensor& to, Stream stream);

 private:
  /// The launches for copies of one form, for the bindings that pass its symbols' guards.
  struct Plan {
    Schedule schedule;
    std::vector<ReadyLaunch> launches;
  };
  struct Problem;

  const Plan& plan_for(const Problem& problem);

  Driver& driver_;
  std::atomic<std::int64_t> compiled_ = 0;
  KernelCache kernels_;
  std::mutex mutex_;
  std::map<std::string, std::list<Plan>> plans_;
};

}  // namespace ingot::gpu
