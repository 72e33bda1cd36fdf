#include "targets/gpu/device/stream_order.h"

#include <utility>

#include "base/check.h"

namespace ingot::gpu {
namespace {

/// A caller who runs further ahead of the device than this is made to wait.
constexpr std::size_t most_held_entries = 256;
constexpr std::int64_t most_held_bytes = std::int64_t{1} << 30;

/// Guards `is_shared` and `written` of every TrackedMemory, which as a deleter can have no mutex of its own.
constinit std::mutex tracking_mutex;

TrackedMemory* tracking_of(const Tensor& tensor) { return std::get_deleter<TrackedMemory>(tensor.owner()); }

Tensor tracked(const Tensor& tensor, TrackedMemory tracking) {
  tracking.foreign = tensor.owner();
  return {tensor.dtype(),
          tensor.shape(),
          tensor.strides(),
          tensor.data(),
          std::shared_ptr<void>(tensor.owner().get(), std::move(tracking)),
          tensor.memory(),
          tensor.device()};
}

/// Null if it is known to have been passed.
std::shared_ptr<Fence> writer_of(const Tensor& tensor) {
  const TrackedMemory* tracking = tracking_of(tensor);
  if (tracking == nullptr) return nullptr;
  const std::lock_guard lock(tracking_mutex);
  return tracking->written && !tracking->written->is_passed ? tracking->written : nullptr;
}

}  // namespace

Tensor as_unordered(const Tensor& borrowed) { return tracked(borrowed, {.is_unordered = true}); }

void StreamOrder::follow_writer(const Tensor& tensor, Stream stream) {
  if (const std::shared_ptr<Fence> writer = writer_of(tensor)) follow(*writer, stream);
}

void StreamOrder::follow_writer_for_host(const Tensor& tensor, Stream stream) {
  const std::shared_ptr<Fence> writer = writer_of(tensor);
  if (!writer) return;
  if (writer->stream.is_capturing()) {
    if (driver_.drain()) return;
    fail<DeviceError>(
        "a captured request's output cannot be read during a capture, or after the GPU has failed");
  }
  // On the host, since a default stream that waited would hold up the other threads' requests.
  if (!writer->event) return follow(*writer, stream);
  writer->event->wait();
  writer->is_passed = true;
}

void StreamOrder::follow(Fence& fence, Stream stream) {
  const StreamIdentity identity = driver_.identify(stream);
  if (identity == fence.stream) return;
  if (fence.stream.is_capturing()) {
    if (identity.capture == fence.stream.capture) fence.event->precede(stream);
    return;
  }
  if (!fence.event) {
    driver_.synchronize(0);
  } else if (identity.is_capturing()) {
    fence.event->wait();  // A graph cannot depend on work outside it.
  } else if (!fence.event->is_passed()) {
    return fence.event->precede(stream);
  }
  fence.is_passed = true;
}

bool StreamOrder::protect(const Tensor& tensor, Stream stream, const StreamIdentity& identity) {
  TrackedMemory* tracking = tracking_of(tensor);
  if (tracking == nullptr) return true;
  if (!tracking->cache) return !tracking->is_unordered;
  const StreamIdentity& home = tracking->bin.stream;
  if (home == identity || (identity == StreamIdentity() && pool_.has(home))) return true;
  if (identity.is_capturing() && identity.capture != home.capture)
    blocks_.keep_for_graph(stream, identity, tensor.owner());
  const std::lock_guard lock(tracking_mutex);
  tracking->is_shared = true;
  return true;
}

StreamOrder::Held StreamOrder::Backlog::pop() {
  Held first = std::move(entries.front());
  entries.pop_front();
  bytes -= first.bytes;
  return first;
}

void StreamOrder::hold(std::vector<Tensor> tensors, Stream stream, const StreamIdentity& identity) {
  if (identity.is_capturing()) {
    for (const Tensor& tensor : tensors) blocks_.keep_for_graph(stream, identity, tensor.owner());
    return;
  }
  Held held = {record_event(stream), std::move(tensors)};
  for (const Tensor& tensor : held.tensors) held.bytes += tensor.bytes();
  std::unique_lock lock(backlogs_mutex_);
  Backlog& backlog = backlogs_[identity];
  // Two entries always stay, so that the device has work while the host waits.
  const bool is_full = backlog.entries.size() >= most_held_entries ||
                       (backlog.entries.size() > 1 && backlog.bytes + held.bytes > most_held_bytes);
  const std::shared_ptr<Event> oldest = is_full ? backlog.entries.front().end : nullptr;
  backlog.bytes += held.bytes;
  backlog.entries.push_back(std::move(held));
  has_backlog_ = true;
  lock.unlock();
  if (oldest) oldest->wait();
  release_finished();
}

void StreamOrder::release_finished() {
  if (!has_backlog_.load(std::memory_order_relaxed)) return;
  // Dropped after the lock, since their owners may do anything.
  std::vector<Held> finished;
  const std::lock_guard lock(backlogs_mutex_);
  for (auto& [identity, backlog] : backlogs_) {
    while (!backlog.entries.empty() && backlog.entries.front().end->is_passed())
      finished.push_back(backlog.pop());
  }
  std::erase_if(backlogs_, [](const auto& entry) { return entry.second.entries.empty(); });
  has_backlog_ = !backlogs_.empty();
}

std::shared_ptr<Event> StreamOrder::record_event(Stream stream) {
  std::unique_lock lock(events_mutex_);
  std::unique_ptr<Event> event;
  if (!idle_events_.empty()) {
    event = std::move(idle_events_.back());
    idle_events_.pop_back();
  }
  lock.unlock();
  if (!event) event = driver_.create_event();
  event->record(stream);
  return {event.release(), [this](Event* used) {
            const std::lock_guard again(events_mutex_);
            idle_events_.emplace_back(used);
          }};
}

std::shared_ptr<Fence> StreamOrder::make_fence(Stream stream, const StreamIdentity& identity) {
  return std::make_shared<Fence>(identity, identity == StreamIdentity() ? nullptr : record_event(stream));
}

void StreamOrder::mark_written(Tensor& tensor, std::shared_ptr<Fence> fence) {
  if (TrackedMemory* tracking = tracking_of(tensor)) {
    const std::lock_guard lock(tracking_mutex);
    tracking->written.swap(fence);
  } else {
    tensor = tracked(tensor, {.written = std::move(fence)});
  }
}

}  // namespace ingot::gpu
