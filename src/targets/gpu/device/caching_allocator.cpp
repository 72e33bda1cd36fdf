#include "targets/gpu/device/caching_allocator.h"

#include <utility>

#include "base/check.h"
#include "base/hash.h"

namespace ingot::gpu {
namespace {

/// When more than this lies idle and still no block fits, the sizes in use have changed, and it all goes
/// back.
constexpr std::int64_t most_idle_bytes = std::int64_t{2} << 30;
/// Enough to repay one wait for the whole device.
constexpr std::size_t most_quarantined_blocks = 64;
constexpr std::int64_t most_quarantined_bytes = 256 << 20;

template <class Shelves>
void* pop(Shelves& shelves, const CachingAllocator::Bin& bin) {
  const auto found = shelves.find(bin);
  if (found == shelves.end() || found->second.empty()) return nullptr;
  void* block = found->second.back();
  found->second.pop_back();
  return block;
}

CachingAllocator::Bin for_any_stream(const CachingAllocator::Bin& bin) {
  return {bin.bytes, bin.memory, no_stream};
}

}  // namespace

std::size_t CachingAllocator::BinHash::operator()(const Bin& bin) const {
  return hash_combine(bin.bytes + static_cast<int>(bin.memory), bin.stream.stream);
}

void* CachingAllocator::take(const Bin& bin, Stream stream) {
  std::unique_lock lock(mutex_);
  const bool is_capturing = bin.stream.is_capturing();
  if (void* block = is_capturing ? pop(graph_of(stream, bin.stream).blocks, bin) : take_idle(bin))
    return block;
  if (void* block = take_idle(for_any_stream(bin))) return block;
  const bool quarantine_is_full =
      quarantined_.size() >= most_quarantined_blocks || quarantined_bytes_ >= most_quarantined_bytes;
  const bool has_too_much = idle_bytes_ > most_idle_bytes;
  lock.unlock();
  // Either would wait for the device, which a capture does not survive.
  if (quarantine_is_full && !is_capturing) {
    end_quarantine();
    const std::lock_guard again(mutex_);
    if (void* block = take_idle(for_any_stream(bin))) return block;
  }
  if (has_too_much && !is_capturing) release_idle();
  return allocate(bin.bytes, bin.memory);
}

void* CachingAllocator::take_idle(const Bin& bin) {
  void* block = pop(idle_, bin);
  if (block != nullptr) idle_bytes_ -= bin.bytes;
  return block;
}

void CachingAllocator::put(const Bin& bin, void* block, bool is_shared) noexcept {
  const std::lock_guard lock(mutex_);
  if (const auto graph = graphs_.find(bin.stream.capture); graph != graphs_.end()) {
    graph->second.blocks[is_shared ? for_any_stream(bin) : bin].push_back(block);
  } else if (is_shared || bin.stream.is_capturing()) {
    quarantine(bin, block);
  } else {
    idle_[bin].push_back(block);
    idle_bytes_ += bin.bytes;
  }
}

void CachingAllocator::quarantine(const Bin& bin, void* block) {
  quarantined_.emplace_back(for_any_stream(bin), block);
  quarantined_bytes_ += bin.bytes;
  idle_bytes_ += bin.bytes;
}

void CachingAllocator::end_quarantine() {
  // Taken first, since the wait does not cover what other threads queue during it.
  std::unique_lock lock(mutex_);
  const auto blocks = std::exchange(quarantined_, {});
  idle_bytes_ -= std::exchange(quarantined_bytes_, 0);
  lock.unlock();
  const bool has_waited = driver_.drain();
  for (const auto& [bin, block] : blocks) put(bin, block, !has_waited);
}

void* CachingAllocator::allocate(std::int64_t bytes, Memory memory) {
  if (void* data = driver_.allocate(bytes, memory)) return data;
  release_idle();
  if (void* data = driver_.allocate(bytes, memory)) return data;
  fail<OutOfMemoryError>("cannot allocate {} bytes of {} memory for {} device {} ({})", bytes,
                         memory == Memory::device ? "device" : "pinned", driver_.platform(),
                         driver_.ordinal(), driver_.device_name());
}

CachingAllocator::Graph& CachingAllocator::graph_of(Stream stream, const StreamIdentity& identity) {
  if (const auto found = graphs_.find(identity.capture); found != graphs_.end()) return found->second;
  const std::shared_ptr<void> life(this, [flag = has_dead_graph_](void*) { *flag = true; });
  driver_.give_to_graph(stream, life);
  return graphs_[identity.capture] = {.life = life};
}

void CachingAllocator::keep_for_graph(Stream stream, const StreamIdentity& identity,
                                      std::shared_ptr<void> resource) {
  const std::lock_guard lock(mutex_);
  graph_of(stream, identity).resources.push_back(std::move(resource));
}

void CachingAllocator::release_dead_graphs() noexcept {
  if (!has_dead_graph_->load(std::memory_order_relaxed) || !has_dead_graph_->exchange(false)) return;
  // Dropped after the lock, since they may hold blocks.
  std::vector<Graph> dead;
  const std::lock_guard lock(mutex_);
  for (auto entry = graphs_.begin(); entry != graphs_.end();) {
    if (!entry->second.life.expired()) {
      ++entry;
      continue;
    }
    for (const auto& [bin, blocks] : dead.emplace_back(std::move(entry->second)).blocks) {
      for (void* block : blocks) quarantine(bin, block);
    }
    entry = graphs_.erase(entry);
  }
}

std::int64_t CachingAllocator::idle_bytes() const {
  const std::lock_guard lock(mutex_);
  return idle_bytes_;
}

void CachingAllocator::release_idle() noexcept {
  release_dead_graphs();
  std::unique_lock lock(mutex_);
  Shelves idle = std::exchange(idle_, {});
  for (const auto& [bin, block] : std::exchange(quarantined_, {})) idle[bin].push_back(block);
  idle_bytes_ = quarantined_bytes_ = 0;
  lock.unlock();
  for (const auto& [bin, blocks] : idle) {
    for (void* block : blocks) driver_.release(block, bin.memory);
  }
}

}  // namespace ingot::gpu
