#include "targets/gpu/device/stream_pool.h"

#include <algorithm>

namespace ingot::gpu {

StreamPool::~StreamPool() {
  for (const Stream stream : idle_) driver_.destroy_stream(stream);
}

bool StreamPool::has(const StreamIdentity& stream) {
  const std::lock_guard lock(mutex_);
  return std::ranges::find(made_, stream) != made_.end();
}

StreamPool::Loan::Loan(StreamPool& pool) : pool_(pool) {
  const std::lock_guard lock(pool.mutex_);
  if (pool.loans_ > 0 && pool.idle_.empty()) {
    stream_ = pool.driver_.create_ordered_stream();
    pool.made_.push_back(pool.driver_.identify(stream_));
  } else if (pool.loans_ > 0) {
    stream_ = pool.idle_.back();
    pool.idle_.pop_back();
  }
  ++pool.loans_;
}

StreamPool::Loan::~Loan() {
  const std::lock_guard lock(pool_.mutex_);
  --pool_.loans_;
  if (stream_ != 0) pool_.idle_.push_back(stream_);
}

}  // namespace ingot::gpu
