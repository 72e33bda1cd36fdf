#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>

namespace ingot {

/// Finds the one copy of a weight in some memory, for every Program that needs it there. A key names all that
/// the bytes depend on, and they are never written again, so sharing them cannot be noticed. The store keeps
/// nothing alive. Safe from many threads.
class WeightStore {
 public:
  /// The host's. Each GPU has its own.
  static WeightStore& of_host();

  /// Null if nothing holds such a copy.
  std::shared_ptr<void> find(const std::string& key);
  /// Returns the copy to use: another thread's, if that one was first.
  std::shared_ptr<void> add(const std::string& key, std::shared_ptr<void> copy);

 private:
  std::mutex mutex_;
  std::unordered_map<std::string, std::weak_ptr<void>> copies_;
  /// The size at which dead entries are next swept out.
  std::size_t next_sweep_ = 0;
};

}  // namespace ingot
