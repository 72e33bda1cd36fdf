#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "inbox.h"
#include "ingot/tensor.h"

namespace ingot::python {

/// Writes to sockets on threads of its own. Copying a large answer into the kernel takes an event loop longer
/// than all the rest of the request, and Python's threads would wait for the GIL between writes.
class Sender {
 public:
  explicit Sender(int threads);
  Sender(const Sender&) = delete;
  Sender& operator=(const Sender&) = delete;
  ~Sender();

  /// Writes as much of the dense `parts` as the socket takes at once, and posts that number of bytes. The
  /// caller writes the rest, and so meets any error. It may close the socket meanwhile.
  void send(int socket, std::vector<Tensor> parts, std::shared_ptr<Inbox> inbox, std::uint64_t key);

 private:
  struct Job {
    int socket = -1;
    std::vector<Tensor> parts;
    std::shared_ptr<Inbox> inbox;
    std::uint64_t key = 0;
  };

  void work();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Job> jobs_;
  /// Counts the jobs that have come. It changes under the mutex.
  std::atomic<std::uint64_t> arrivals_ = 0;
  /// Whether a thread is watching that count, so that none need be woken.
  bool is_polling_ = false;
  bool is_closed_ = false;
  /// Last, so that they are joined first.
  std::vector<std::jthread> threads_;
};

}  // namespace ingot::python
