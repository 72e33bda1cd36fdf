#pragma once

#include <atomic>
#include <functional>
#include <mutex>

#include "runtime/plan_cache.h"

namespace ingot::runtime {

/// Answers the alarms of float16 plans, so that a request gives what float32 would.
///
/// An alarm says only that something upstream is not finite. The request is then run once more as a survey,
/// in a type that cannot overflow, which names the values that do not fit. Those stay in float32 from then
/// on, and the request is repeated. A request that has returned with its work queued cannot be, so its alarm
/// becomes its fault.
class RangeGuard {
 public:
  RangeGuard(Engine& engine, PlanCache& plans) : engine_(engine), plans_(plans) {}

  /// Calls `attempt` until no alarm goes off. It must end by waiting if it is told to, or `is_on_trial`.
  void run(const Values& arguments, Queue& queue, bool waits, const std::function<void(bool waits)>& attempt);
  /// Takes in the alarm of such a request.
  void learn_late(Outcome& outcome);
  /// Whether a request waits for its work although its caller has not asked it to: the first one, since most
  /// models that overflow always do, and many after an alarm that came too late.
  bool is_on_trial(const Queue& queue) const {
    return engine_.is_watched && trials_ > 0 && !queue.is_capturing();
  }

  /// Makes the next request such a one, since the weights are new.
  void put_on_trial() {
    if (trials_ < 1) trials_ = 1;
  }

  /// What has been learnt is kept in a saved program, beside the target's own cache.
  void save(CacheEntries& entries) const;
  void restore(const CacheEntries& entries);

  std::int64_t repeats() const { return repeats_; }

 private:
  /// The nodes whose values do not fit, for this request.
  std::set<std::string> survey(const Values& arguments, Queue& queue);
  void learn_by_survey(const std::set<std::string>& alarms, const Values& arguments, Queue& queue);
  void adopt(opt::RangeFacts facts);

  Engine& engine_;
  PlanCache& plans_;
  /// Held while learning.
  mutable std::mutex mutex_;
  opt::RangeFacts facts_;
  std::atomic<std::int64_t> trials_ = 1;
  std::atomic<std::int64_t> repeats_ = 0;
};

}  // namespace ingot::runtime
