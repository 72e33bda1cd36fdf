#pragma once

#include <deque>

#include "targets/gpu/device/caching_allocator.h"
#include "targets/gpu/device/stream_pool.h"

namespace ingot::gpu {

/// The end of a request's work on a stream. It outlives the stream, and serves any thread.
struct Fence {
  enum class Verdict : std::uint8_t { open, clean, failed };

  Fence(const StreamIdentity& stream, std::shared_ptr<Event> event)
      : stream(stream), event(std::move(event)) {}
  virtual ~Fence() = default;

  /// Waits, and throws an InputError if the request has failed.
  virtual void raise_fault() = 0;

  const StreamIdentity stream;
  std::shared_ptr<Event> event;
  std::atomic<bool> is_passed = false;
  std::atomic<Verdict> verdict = Verdict::open;
  /// Whether the results may be read where no fault can be raised, as by another library.
  std::atomic<bool> is_exposed = false;
};

/// Stands between the outputs of a request and its fence, so that a prepared one moves them all on at once.
struct Writer {
  std::shared_ptr<Fence> fence;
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
  /// Whether anything but Ingot may read it.
  bool is_exposed = false;
  /// The last request that was left writing it.
  std::shared_ptr<Writer> written;
};

/// The same tensor, marked so that a request which returns before its work is done keeps it alive until then.
Tensor as_unordered(const Tensor& borrowed);

/// The last request that was left writing the tensor, unless that is known to have succeeded.
std::shared_ptr<Fence> writer_of(const Tensor& tensor);
/// Notes that the writer's work writes the tensor.
void mark_written(Tensor& tensor, const std::shared_ptr<Writer>& writer);
/// Makes the fence the writer's.
void advance(Writer& writer, std::shared_ptr<Fence> fence);
/// For a tensor that is about to be overwritten, after which a failure of its writer is no longer its own.
void forget_failed_writer(const Tensor& tensor);
/// For a tensor that another library is given.
void mark_exposed(const Tensor& tensor);

/// A prepared request's tensors, which must outlive this. It looks at each for about a nanosecond.
class BoundTensors {
 public:
  void add_input(const Tensor& tensor);
  /// It must have been marked as written.
  void add_output(const Tensor& tensor);

  /// Whether no request but the writer's own may be writing any of them, or has failed to.
  bool are_left_to(const Writer& writer) const;
  /// Makes the fence the writer's, and the writer that of the outputs.
  void mark_written(const std::shared_ptr<Writer>& writer, std::shared_ptr<Fence> fence) const;

 private:
  std::vector<TrackedMemory*> all_;
  std::vector<TrackedMemory*> outputs_;
};

/// Makes one GPU's tensors safe to pass between streams and threads, and to drop, while work on them is
/// queued. Safe from many threads. It must outlive its fences.
class StreamOrder {
 public:
  StreamOrder(Driver& driver, CachingAllocator& blocks, StreamPool& pool)
      : driver_(driver), blocks_(blocks), pool_(pool) {}

  /// Makes the stream's later work wait for any request that was left writing the tensor. If that one was
  /// captured, launching its graph in time is up to the caller.
  void follow_writer(const Tensor& tensor, Stream stream);
  /// The same, for a copy to the host. That waits for a graph's launches too, on whatever stream, and raises
  /// the request's fault.
  void follow_writer_for_host(const Tensor& tensor);
  static void follow(Fence& fence, Stream stream, const StreamIdentity& identity);

  /// Keeps the tensor's memory from being reused before the work that is about to be queued has finished.
  /// Returns false if that takes a call of `hold`, after the work.
  bool protect(const Tensor& tensor, Stream stream, const StreamIdentity& identity);
  /// Keeps the tensors until the work that is now on the stream has finished.
  void hold(std::vector<Tensor> tensors, Stream stream, const StreamIdentity& identity);
  /// The same, up to an event that has been recorded there, outside any capture.
  void hold(std::vector<Tensor> tensors, std::shared_ptr<Event> end, const StreamIdentity& identity);
  /// Drops those that need be held no longer.
  void release_finished();

  /// A recycled event, at the end of what is on the stream now.
  std::shared_ptr<Event> record_event(Stream stream);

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
