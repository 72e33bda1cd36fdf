#pragma once

#include <deque>

#include "targets/gpu/device/caching_allocator.h"
#include "targets/gpu/device/stream_pool.h"

namespace ingot::gpu {

/// The work that had been queued on a stream at one moment. It outlives the stream, and serves any thread.
struct Fence {
  Fence(const StreamIdentity& stream, std::shared_ptr<Event> event)
      : stream(stream), event(std::move(event)) {}

  const StreamIdentity stream;
  /// Null for the default stream, which can always be waited for itself.
  const std::shared_ptr<Event> event;
  std::atomic<bool> is_passed = false;
};

/// The deleter of a device tensor's owner. It is where all the views of that memory keep what queued work
/// does with it.
struct TrackedMemory {
  void operator()(void* block) const {
    if (cache) cache->put(bin, block, is_shared);
  }

  /// Where a block goes back to.
  std::shared_ptr<CachingAllocator> cache;
  CachingAllocator::Bin bin;
  /// The owner of any other memory.
  std::shared_ptr<void> foreign;
  /// Whether that owner may reuse it as soon as it is dropped, for work on a stream that is not known.
  bool is_unordered = false;
  /// Whether another stream than the bin's has used the block.
  bool is_shared = false;
  /// The end of the last request that was left writing it.
  std::shared_ptr<Fence> written;
};

/// The same tensor, marked so that a request which returns before its work is done keeps it alive until then.
Tensor as_unordered(const Tensor& borrowed);

/// Makes one GPU's tensors safe to pass between streams and threads, and to drop, while work on them is
/// queued. Safe from many threads. It must outlive its fences.
class StreamOrder {
 public:
  StreamOrder(Driver& driver, CachingAllocator& blocks, StreamPool& pool)
      : driver_(driver), blocks_(blocks), pool_(pool) {}

  /// Makes the stream's later work wait for any request that was left writing the tensor. If that one was
  /// captured, launching its graph in time is up to the caller.
  void follow_writer(const Tensor& tensor, Stream stream);
  /// The same, for a copy to the host. That waits for a graph's launches too, on whatever stream.
  void follow_writer_for_host(const Tensor& tensor, Stream stream);

  /// Keeps the tensor's memory from being reused before the work that is about to be queued has finished.
  /// Returns false if that takes a call of `hold`, after the work.
  bool protect(const Tensor& tensor, Stream stream, const StreamIdentity& identity);
  /// Keeps the tensors until the work that is now on the stream has finished.
  void hold(std::vector<Tensor> tensors, Stream stream, const StreamIdentity& identity);
  /// Drops those that need be held no longer.
  void release_finished();

  /// A recycled event, at the end of what is on the stream now.
  std::shared_ptr<Event> record_event(Stream stream);
  std::shared_ptr<Fence> make_fence(Stream stream, const StreamIdentity& identity);
  /// Notes that the work before the fence writes the tensor.
  static void mark_written(Tensor& tensor, std::shared_ptr<Fence> fence);

 private:
  struct Held {
    std::shared_ptr<Event> end;
    std::vector<Tensor> tensors;
    std::int64_t bytes = 0;
  };
  /// One stream's, in its order.
  struct Backlog {
    std::deque<Held> entries;
    std::int64_t bytes = 0;

    Held pop();
  };

  void follow(Fence& fence, Stream stream);

  Driver& driver_;
  CachingAllocator& blocks_;
  StreamPool& pool_;

  std::mutex events_mutex_;
  std::vector<std::unique_ptr<Event>> idle_events_;
  std::mutex backlogs_mutex_;
  std::map<StreamIdentity, Backlog> backlogs_;
  std::atomic<bool> has_backlog_ = false;
};

}  // namespace ingot::gpu
