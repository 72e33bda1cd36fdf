#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <utility>
#include <variant>
#include <vector>

#include "ingot/serving/batcher.h"

namespace ingot::python {

/// Carries news from Ingot's threads to an event loop, which watches its file descriptor. Those threads never
/// need the GIL for it.
class Inbox {
 public:
  /// A Batcher's reply, or a Sender's count of bytes.
  using Result = std::variant<Reply, std::int64_t>;
  using Results = std::vector<std::pair<std::uint64_t, Result>>;

  Inbox();
  Inbox(const Inbox&) = delete;
  Inbox& operator=(const Inbox&) = delete;
  ~Inbox();

  int descriptor() const { return descriptor_; }
  /// Makes the descriptor readable, until the next `take`.
  void ring() const;
  void post(std::uint64_t key, Result result);
  Results take();

 private:
  const int descriptor_;
  std::mutex mutex_;
  Results results_;
};

/// Python's Inbox. A shared_ptr that nanobind made would need the GIL to be dropped.
struct InboxHandle {
  std::shared_ptr<Inbox> inbox = std::make_shared<Inbox>();
};

}  // namespace ingot::python
