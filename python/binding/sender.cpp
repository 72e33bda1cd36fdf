#include "sender.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <cstddef>
#include <utility>

namespace ingot::python {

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
  {
    const std::lock_guard lock(mutex_);
    jobs_.push_back({own, std::move(parts), std::move(inbox), key});
  }
  changed_.notify_one();
}

void Sender::work() {
  while (true) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return is_closed_ || !jobs_.empty(); });
    if (jobs_.empty()) return;
    const Job job = std::move(jobs_.front());
    jobs_.pop_front();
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
