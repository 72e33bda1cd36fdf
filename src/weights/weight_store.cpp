#include "weights/weight_store.h"

#include <memory>
#include <mutex>
#include <string>

namespace ingot {

WeightStore& WeightStore::of_host() {
  // Never destroyed, since other threads may compile while the process exits.
  static auto& store = *new WeightStore;
  return store;
}

std::shared_ptr<void> WeightStore::find(const std::string& key) {
  const std::lock_guard lock(mutex_);
  const auto found = copies_.find(key);
  return found != copies_.end() ? found->second.lock() : nullptr;
}

std::shared_ptr<void> WeightStore::add(const std::string& key, std::shared_ptr<void> copy) {
  const std::lock_guard lock(mutex_);
  if (copies_.size() >= next_sweep_) {
    std::erase_if(copies_, [](const auto& entry) { return entry.second.expired(); });
    next_sweep_ = 2 * copies_.size() + 64;
  }
  std::weak_ptr<void>& entry = copies_[key];
  if (std::shared_ptr<void> earlier = entry.lock()) return earlier;
  entry = copy;
  return copy;
}

}  // namespace ingot
