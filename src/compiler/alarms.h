#pragma once

#include <atomic>
#include <mutex>
#include <set>
#include <string>
#include <utility>

namespace ingot {

/// The names of the nodes whose op::Watch has gone off during a request. Safe from many threads.
class Alarms {
 public:
  void raise(const std::string& name) {
    const std::lock_guard lock(mutex_);
    names_.insert(name);
    any_ = true;
  }

  bool any() const { return any_; }

  std::set<std::string> names() {
    const std::lock_guard lock(mutex_);
    return names_;
  }

  /// Forgets them.
  std::set<std::string> take() {
    const std::lock_guard lock(mutex_);
    any_ = false;
    return std::exchange(names_, {});
  }

 private:
  std::mutex mutex_;
  std::set<std::string> names_;
  std::atomic<bool> any_ = false;
};

}  // namespace ingot
