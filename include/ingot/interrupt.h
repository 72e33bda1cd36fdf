#pragma once

#include <chrono>
#include <functional>
#include <optional>

namespace ingot {

/// While it lives, long work on this thread calls `check` now and then, and stops if that throws. An empty
/// function leaves the enclosing scope in force.
class InterruptScope {
 public:
  /// Python's check takes its lock, for which a busy thread makes it wait 5 ms.
  static constexpr std::chrono::milliseconds period{200};

  /// `check` must outlive the scope.
  explicit InterruptScope(const std::function<void()>& check);
  InterruptScope(const InterruptScope&) = delete;
  InterruptScope& operator=(const InterruptScope&) = delete;
  ~InterruptScope();

 private:
  friend void poll_interrupt();

  const std::function<void()>& check_;
  InterruptScope* const outer_;
  std::optional<std::chrono::nanoseconds> due_;
};

}  // namespace ingot
