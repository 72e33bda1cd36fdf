#pragma once

#include <mutex>
#include <vector>

#include "targets/gpu/device/driver.h"

namespace ingot::gpu {

/// Lends streams to requests that name none, so that those of several threads run side by side. Each is
/// ordered with the default stream, as the caller's own work on its tensors is. Safe from many threads.
class StreamPool {
 public:
  explicit StreamPool(Driver& driver) : driver_(driver) {}
  StreamPool(const StreamPool&) = delete;
  StreamPool& operator=(const StreamPool&) = delete;
  ~StreamPool();

  /// Whether the stream is one of those that it lends.
  bool has(const StreamIdentity& stream);

  /// A request that is alone gets the default stream itself. The borrower waits for its work before the
  /// loan ends.
  class Loan {
   public:
    explicit Loan(StreamPool& pool);
    Loan(const Loan&) = delete;
    Loan& operator=(const Loan&) = delete;
    ~Loan();

    Stream stream() const { return stream_; }

   private:
    StreamPool& pool_;
    Stream stream_ = 0;
  };

 private:
  Driver& driver_;
  std::mutex mutex_;
  int loans_ = 0;
  std::vector<Stream> idle_;
  std::vector<StreamIdentity> made_;
};

}  // namespace ingot::gpu
