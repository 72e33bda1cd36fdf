#include "targets/gpu/device/stream_order.h"

#include <algorithm>
#include <utility>

#include "base/check.h"

namespace ingot::gpu {
namespace {

/// A caller who runs further ahead of the device than this is made to wait.
constexpr std::size_t most_held_entries = 256;
constexpr std::int64_t most_held_bytes = std::int64_t{1} << 30;

/// Guards every Writer, and what changes in every TrackedMemory, which as a deleter can have no mutex of its
/// own.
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

bool is_settled(const std::shared_ptr<Writer>& writer) {
  return !writer ||
         (writer->fence->verdict == Fence::Verdict::clean && !writer->fence->stream.is_capturing());
}

}  // namespace

Tensor as_unordered(const Tensor& borrowed) {
  return tracked(borrowed, {.is_unordered = true, .is_exposed = true});
}

std::shared_ptr<Fence> writer_of(const Tensor& tensor) {
  const TrackedMemory* tracking = tracking_of(tensor);
  if (tracking == nullptr) return nullptr;
  const std::lock_guard lock(tracking_mutex);
  return is_settled(tracking->written) ? nullptr : tracking->written->fence;
}

void mark_written(Tensor& tensor, const std::shared_ptr<Writer>& writer) {
  if (tracking_of(tensor) == nullptr) tensor = tracked(tensor, {.is_exposed = true});
  TrackedMemory& tracking = *tracking_of(tensor);
  // Dropped after the lock, as below.
  std::shared_ptr<Writer> earlier = writer;
  const std::lock_guard lock(tracking_mutex);
  tracking.written.swap(earlier);
  if (tracking.is_exposed) writer->fence->is_exposed = true;
}

void advance(Writer& writer, std::shared_ptr<Fence> fence) {
  const std::lock_guard lock(tracking_mutex);
  writer.fence.swap(fence);
}

void forget_failed_writer(const Tensor& tensor) {
  TrackedMemory* tracking = tracking_of(tensor);
  if (tracking == nullptr) return;
  std::shared_ptr<Writer> earlier;
  const std::lock_guard lock(tracking_mutex);
  if (tracking->written && tracking->written->fence->verdict == Fence::Verdict::failed)
    tracking->written.swap(earlier);
}

void mark_exposed(const Tensor& tensor) {
  TrackedMemory* tracking = tracking_of(tensor);
  if (tracking == nullptr) return;
  const std::lock_guard lock(tracking_mutex);
  tracking->is_exposed = true;
  if (tracking->written) tracking->written->fence->is_exposed = true;
}

void BoundTensors::add_input(const Tensor& tensor) {
  if (TrackedMemory* tracking = tracking_of(tensor)) all_.push_back(tracking);
}

void BoundTensors::add_output(const Tensor& tensor) {
  add_input(tensor);
  if (TrackedMemory* tracking = tracking_of(tensor)) outputs_.push_back(tracking);
}

bool BoundTensors::are_left_to(const Writer& writer) const {
  const std::lock_guard lock(tracking_mutex);
  return std::ranges::all_of(all_, [&](const TrackedMemory* tracking) {
    return tracking->written.get() == &writer || is_settled(tracking->written);
  });
}

void BoundTensors::mark_written(const std::shared_ptr<Writer>& writer, std::shared_ptr<Fence> fence) const {
  std::vector<std::shared_ptr<Writer>> earlier;
  const std::lock_guard lock(tracking_mutex);
  bool is_exposed = false;
  for (TrackedMemory* tracking : outputs_) {
    is_exposed |= tracking->is_exposed;
    if (tracking->written != writer) earlier.push_back(std::exchange(tracking->written, writer));
  }
  fence->is_exposed = is_exposed;
  writer->fence.swap(fence);
}

void StreamOrder::follow_writer(const Tensor& tensor, Stream stream) {
  if (const std::shared_ptr<Fence> writer = writer_of(tensor))
    follow(*writer, stream, driver_.identify(stream));
}

void StreamOrder::follow_writer_for_host(const Tensor& tensor) {
  const std::shared_ptr<Fence> writer = writer_of(tensor);
  if (!writer) return;
  // It waits on the host, since a default stream that waited would hold up the other threads' requests.
  if (!writer->stream.is_capturing()) return writer->raise_fault();
  if (!driver_.drain()) {
    fail<DeviceError>(
        "a captured request's output cannot be read during a capture, or after the GPU has failed");
  }
}

void StreamOrder::follow(Fence& fence, Stream stream, const StreamIdentity& identity) {
  if (identity == fence.stream || fence.is_passed) return;
  if (fence.stream.is_capturing()) {
    if (identity.capture == fence.stream.capture) fence.event->precede(stream);
    return;
  }
  if (identity.is_capturing()) {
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
  hold(std::move(tensors), record_event(stream), identity);
}

void StreamOrder::hold(std::vector<Tensor> tensors, std::shared_ptr<Event> end,
                       const StreamIdentity& identity) {
  Held held = {std::move(end), std::move(tensors)};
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

}  // namespace ingot::gpu
