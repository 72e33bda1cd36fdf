#include "runtime/admission_control.h"

#include <algorithm>

#include "base/interrupt.h"

namespace ingot::runtime {

AdmissionControl::AdmissionControl(std::int64_t limit) : limit_(limit) {}

AdmissionControl::Pass::Pass(AdmissionControl& gate, std::int64_t bytes)
    : gate_(gate), bytes_(std::clamp<std::int64_t>(bytes, 1, gate.limit_)) {
  std::unique_lock lock(gate.mutex_);
  const auto place = gate.line_.insert(gate.line_.end(), this);
  const auto is_its_turn = [&] { return gate.line_.front() == this && bytes_ <= gate.limit_ - gate.held_; };
  if (!is_its_turn()) ++gate.waits_;
  while (!gate.changed_.wait_for(lock, InterruptScope::period / 2, is_its_turn)) {
    lock.unlock();
    try {
      poll_interrupt();
    } catch (...) {
      lock.lock();
      gate.line_.erase(place);
      gate.changed_.notify_all();
      throw;
    }
    lock.lock();
  }
  gate.line_.erase(place);
  gate.held_ += bytes_;
  gate.changed_.notify_all();
}

AdmissionControl::Pass::~Pass() {
  const std::lock_guard lock(gate_.mutex_);
  gate_.held_ -= bytes_;
  gate_.changed_.notify_all();
}

}  // namespace ingot::runtime
