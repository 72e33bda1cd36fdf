#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "ingot/serving/batcher.h"

namespace ingot::python {

/// Carries news from Ingot's threads to an event loop, which watches its file descriptor. Those threads never
/// need the GIL for it.
class Inbox {
 public:
  using Replies = std::vector<std::pair<std::uint64_t, Reply>>;

  Inbox();
  Inbox(const Inbox&) = delete;
  Inbox& operator=(const Inbox&) = delete;
  ~Inbox();

  int descriptor() const { return descriptor_; }
  /// Makes the descriptor readable, until the next `take`.
  void ring() const;
  void post(std::uint64_t key, Reply reply);
  Replies take();

 private:
  const int descriptor_;
  std::mutex mutex_;
  Replies replies_;
};

/// Python's Inbox. A shared_ptr that nanobind made would need the GIL to be dropped.
struct InboxHandle {
  std::shared_ptr<Inbox> inbox = std::make_shared<Inbox>();
};

}  // namespace ingot::python
