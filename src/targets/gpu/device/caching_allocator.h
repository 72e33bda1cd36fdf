#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <unordered_map>

#include "targets/gpu/device/driver.h"

namespace ingot::gpu {

/// Keeps the memory of freed tensors for later ones, and hands it out only where no queued work, and no graph
/// that a caller has captured, can still reach it. Safe from many threads.
class CachingAllocator {
 public:
  /// The freed blocks that can stand in for one another.
  struct Bin {
    std::int64_t bytes = 0;
    Memory memory = Memory::device;
    StreamIdentity stream;
    bool operator==(const Bin&) const = default;
  };

  explicit CachingAllocator(Driver& driver) : driver_(driver) {}
  CachingAllocator(const CachingAllocator&) = delete;
  CachingAllocator& operator=(const CachingAllocator&) = delete;
  ~CachingAllocator() { release_idle(); }

  /// `stream` is the handle of the bin's. Throws an OutOfMemoryError.
  void* take(const Bin& bin, Stream stream);
  /// A block that `is_shared` may be in use on other streams than the bin's. Never calls the driver.
  void put(const Bin& bin, void* block, bool is_shared) noexcept;
  /// Memory straight from the driver. Throws an OutOfMemoryError.
  void* allocate(std::int64_t bytes, Memory memory);

  /// Keeps `resource` for as long as the graph lives that `stream` is being captured into.
  void keep_for_graph(Stream stream, const StreamIdentity& identity, std::shared_ptr<void> resource);
  /// Drops what was kept for graphs that have been destroyed. It may wait for the device, if there are any.
  void release_dead_graphs() noexcept;

  std::int64_t idle_bytes() const;
  void release_idle() noexcept;

 private:
  struct BinHash {
    std::size_t operator()(const Bin& bin) const;
  };
  using Shelves = std::unordered_map<Bin, std::vector<void*>, BinHash>;

  /// What a captured graph may touch whenever it is launched.
  struct Graph {
    /// The driver holds this for as long as the graph, or any instance of it, lives.
    std::weak_ptr<void> life;
    /// Freed, but fit only for later work in the same capture.
    Shelves blocks;
    std::vector<std::shared_ptr<void>> resources;
  };

  /// These take the mutex as held.
  Graph& graph_of(Stream stream, const StreamIdentity& identity);
  void* take_idle(const Bin& bin);
  void quarantine(const Bin& bin, void* block);

  /// Waits for the device, after which any stream may have the blocks that were in quarantine.
  void end_quarantine();

  Driver& driver_;
  mutable std::mutex mutex_;
  /// The blocks that no work can reach are under `no_stream`.
  Shelves idle_;
  std::vector<std::pair<Bin, void*>> quarantined_;
  std::int64_t quarantined_bytes_ = 0;
  /// Of both.
  std::int64_t idle_bytes_ = 0;
  std::map<std::uint64_t, Graph> graphs_;
  /// Set on a thread of the driver's, which may call nothing of the driver's itself.
  const std::shared_ptr<std::atomic<bool>> has_dead_graph_ = std::make_shared<std::atomic<bool>>(false);
};

}  // namespace ingot::gpu
