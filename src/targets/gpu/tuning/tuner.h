#pragma once

#include "targets/gpu/session.h"

namespace ingot::gpu {

/// A candidate whose kernels have been built.
struct Contender {
  std::string name;
  KernelFamily family = KernelFamily::portable;
  /// The cost model's.
  double microseconds = 0;
  std::vector<ReadyLaunch> launches;
};

/// Whether the step is safe to run on made-up data: it takes no address from what it reads.
bool can_be_timed(const Step& step);

/// The same text for any two steps that do the same work at the samples, whatever their names and buffers.
std::string tuning_form(const Step& step, const Schedule& schedule);

/// Times ways to run the steps of one schedule, at its samples, on buffers of its own.
class Tuner {
 public:
  Tuner(Session& session, const Schedule& schedule);
  ~Tuner();

  /// The fastest contender that gives the same results as `reference`. Null if none does.
  const Contender* fastest(const Step& step, std::span<const Contender> contenders,
                           const Contender& reference);

 private:
  class Trial;

  void fill_with_noise(DType dtype, const Tensor& bytes);
  void evict_cache();

  Session& session_;
  const Schedule& schedule_;
  GpuDevice& device_;
  OwnedStream stream_;
  /// Whether the schedule has too many weights for them to stay in the cache from one run to the next.
  bool weights_are_cold_;
  std::map<DType, Tensor> noise_;
  Allocation evictor_;
  Allocation fault_;
  Allocation state_;
};

}  // namespace ingot::gpu
