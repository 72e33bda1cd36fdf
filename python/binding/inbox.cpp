#include "inbox.h"

#include <sys/eventfd.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <string>

namespace ingot::python {

Inbox::Inbox() : descriptor_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
  if (descriptor_ < 0) throw FileError(std::string("cannot open an eventfd: ") + std::strerror(errno));
}

Inbox::~Inbox() { close(descriptor_); }

void Inbox::ring() const { eventfd_write(descriptor_, 1); }

void Inbox::post(std::uint64_t key, Result result) {
  std::unique_lock lock(mutex_);
  results_.emplace_back(key, std::move(result));
  const bool is_first = results_.size() == 1;
  lock.unlock();
  if (is_first) ring();
}

Inbox::Results Inbox::take() {
  // In this order, no result is left behind a descriptor that is silent.
  eventfd_t rings = 0;
  eventfd_read(descriptor_, &rings);
  const std::lock_guard lock(mutex_);
  return std::exchange(results_, {});
}

}  // namespace ingot::python
