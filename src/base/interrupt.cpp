#include "base/interrupt.h"

#include <ctime>

namespace ingot {
namespace {

thread_local InterruptScope* innermost = nullptr;

/// Several times quicker to read than the steady clock, and right to a few milliseconds.
std::chrono::nanoseconds coarse_time() {
  timespec now = {};
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  return std::chrono::seconds(now.tv_sec) + std::chrono::nanoseconds(now.tv_nsec);
}

}  // namespace

InterruptScope::InterruptScope(const std::function<void()>& check) : check_(check), outer_(innermost) {
  if (check) innermost = this;
}

InterruptScope::~InterruptScope() { innermost = outer_; }

void poll_interrupt() {
  InterruptScope* scope = innermost;
  if (scope == nullptr) return;
  if (scope->due_) {
    if (coarse_time() < *scope->due_) return;
    scope->check_();
  }
  scope->due_ = coarse_time() + InterruptScope::period;
}

}  // namespace ingot
