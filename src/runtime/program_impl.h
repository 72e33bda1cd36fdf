#pragma once

#include <memory>
#include <vector>

#include "ingot/program.h"
#include "runtime/admission_control.h"
#include "runtime/buckets.h"
#include "runtime/plan_cache.h"
#include "runtime/range_guard.h"
#include "runtime/results.h"
#include "runtime/seeds.h"

namespace ingot {
struct Program::Impl {
  /// Checks the options against the model, and opens the target. Prepares no plan.
  Impl(Model source, const Options& options, const runtime::OpenTarget& open);

  /// Prepares the plan for plausible sizes, if the model lowers with them.
  void prepare_likely_plan();
  /// Times the stages into `profile`, if it is given.
  Outputs run(const Inputs& request, const RunOptions& options, std::vector<runtime::StageProfile>* profile);

  /// One pass through a request, which a Queue::Alarm may end.
  Outputs attempt(const runtime::Values& arguments, const runtime::Delivery& delivery, runtime::Queue& queue,
                  bool waits);
  /// What a request is charged against the memory limit.
  std::int64_t working_bytes(const runtime::Values& arguments, const runtime::Queue& queue);

  const std::shared_ptr<const Model> model;
  const std::vector<ValueInfo> inputs;
  std::vector<ValueInfo> outputs;
  runtime::Engine engine;
  runtime::PlanCache plans;
  runtime::Buckets buckets;
  runtime::ForkWatch forks;
  runtime::RangeGuard ranges{engine, plans};
  std::optional<runtime::AdmissionControl> admission;
};

namespace runtime {

/// Sets the calling thread's OpenMP team size while it lives.
class ThreadCount {
 public:
  explicit ThreadCount(std::optional<int> threads);
  ThreadCount(const ThreadCount&) = delete;
  ThreadCount& operator=(const ThreadCount&) = delete;
  ~ThreadCount();

 private:
  std::optional<int> previous_;
};

}  // namespace runtime
}  // namespace ingot
