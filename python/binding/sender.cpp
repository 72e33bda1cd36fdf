#include "sender.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <utility>

namespace ingot::python {
namespace {

/// The answers of a batch come closer together than this.
constexpr std::chrono::microseconds polling_time{200};

}  // namespace

Sender::Sender(int threads) {
  for (int i = 0; i < threads; ++i) threads_.emplace_back([this] { work(); });
}

Sender::~Sender() {
  const std::lock_guard lock(mutex_);
  is_closed_ = true;
  changed_.notify_all();
}

void Sender::send(int socket, std::vector<Tensor> parts, std::shared_ptr<Inbox> inbox, std::uint64_t key) {
  // Once the caller has closed it, its number may stand for another client's.
  const int own = fcntl(socket, F_DUPFD_CLOEXEC, 0);
  if (own < 0) return inbox->post(key, 0);
  std::unique_lock lock(mutex_);
  jobs_.push_back({own, std::move(parts), std::move(inbox), key});
  ++arrivals_;
  if (is_polling_) return;
  lock.unlock();
  changed_.notify_one();
}

void Sender::work() {
  while (true) {
    std::unique_lock lock(mutex_);
    if (jobs_.empty() && !std::exchange(is_polling_, true)) {
      const std::uint64_t seen = arrivals_;
      const auto end = std::chrono::steady_clock::now() + polling_time;
      lock.unlock();
      while (arrivals_ == seen && std::chrono::steady_clock::now() < end) std::this_thread::yield();
      lock.lock();
      is_polling_ = false;
    }
    if (jobs_.empty()) {
      if (is_closed_) return;
      changed_.wait(lock);
      continue;
    }
    const Job job = std::move(jobs_.front());
    jobs_.pop_front();
    // The next to come then finds a thread that polls, and the loop is spared waking one.
    if (!is_polling_ || !jobs_.empty()) changed_.notify_one();
    lock.unlock();

    std::vector<iovec> spans;
    for (const Tensor& part : job.parts)
      spans.push_back({part.data(), static_cast<std::size_t>(part.bytes())});
    const msghdr message = {.msg_iov = spans.data(), .msg_iovlen = spans.size()};
    const std::int64_t sent = sendmsg(job.socket, &message, MSG_DONTWAIT | MSG_NOSIGNAL);
    close(job.socket);
    job.inbox->post(job.key, std::max<std::int64_t>(sent, 0));
  }
}

}  // namespace ingot::python
