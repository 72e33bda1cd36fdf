#include "runtime/admission_control.h"

#include <algorithm>

#include "base/interrupt.h"

namespace ingot::runtime {

AdmissionControl::AdmissionControl(std::int64_t limit) : limit_(limit) {}

AdmissionControl::Pass::Pass(AdmissionControl& control, std::int64_t bytes)
    : control_(control), bytes_(std::clamp<std::int64_t>(bytes, 1, control.limit_)) {
  std::unique_lock lock(control.mutex_);
  const auto place = control.line_.insert(control.line_.end(), this);
  const auto is_its_turn = [&] {
    return control.line_.front() == this && bytes_ <= control.limit_ - control.held_;
  };
  if (!is_its_turn()) ++control.waits_;
  while (!control.changed_.wait_for(lock, InterruptScope::period / 2, is_its_turn)) {
    lock.unlock();
    try {
      poll_interrupt();
    } catch (...) {
      lock.lock();
      control.line_.erase(place);
      control.changed_.notify_all();
      throw;
    }
    lock.lock();
  }
  control.line_.erase(place);
  control.held_ += bytes_;
  control.changed_.notify_all();
}

AdmissionControl::Pass::~Pass() {
  const std::lock_guard lock(control_.mutex_);
  control_.held_ -= bytes_;
  control_.changed_.notify_all();
}

}  // namespace ingot::runtime
