#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <list>
#include <mutex>

namespace ingot::runtime {

/// Admits requests in the order that they come, while their working memory together stays within a limit.
class AdmissionControl {
 public:
  /// Throws an OptionError unless the limit is positive.
  explicit AdmissionControl(std::int64_t limit);

  /// A request's share of the limit, held while this lives.
  class Pass {
   public:
    /// Waits its turn, unless it is interrupted. A request that needs the whole limit, or more, runs alone.
    Pass(AdmissionControl& control, std::int64_t bytes);
    Pass(const Pass&) = delete;
    Pass& operator=(const Pass&) = delete;
    ~Pass();

   private:
    AdmissionControl& control_;
    const std::int64_t bytes_;
  };

  /// How many requests have had to wait.
  std::int64_t waits() const { return waits_; }

 private:
  const std::int64_t limit_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::int64_t held_ = 0;
  /// Those that wait, in the order that they came.
  std::list<const Pass*> line_;
  std::atomic<std::int64_t> waits_ = 0;
};

}  // namespace ingot::runtime
