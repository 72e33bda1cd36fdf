#pragma once

#include <atomic>
#include <mutex>
#include <unordered_map>

#include "targets/gpu/stream_pool.h"
#include "tensor/device.h"

namespace ingot::gpu {

class StridedCopier;

/// Memory straight from the driver, which goes back to it with the last copy of this.
using Allocation = std::shared_ptr<void>;

inline std::uintptr_t address_of(const Allocation& allocation) {
  return reinterpret_cast<std::uintptr_t>(allocation.get());
}
inline void* at_address(std::uintptr_t address) { return reinterpret_cast<void*>(address); }

/// Allocates and copies tensors on one Driver's GPU.
class GpuDevice final : public Device, public std::enable_shared_from_this<GpuDevice> {
 public:
  explicit GpuDevice(std::shared_ptr<Driver> driver);
  ~GpuDevice() override;

  Driver& driver() const { return *driver_; }
  StreamPool& streams() { return streams_; }

  std::string platform() const override { return driver_->platform(); }
  int ordinal() const override { return driver_->ordinal(); }
  Tensor allocate(DType dtype, const Extents& shape, Memory memory, Stream stream) override;
  void copy(const Tensor& from, const Tensor& to, Stream stream) override;
  void synchronize(Stream stream) override;

  /// For memory that is kept for long, or that moves between streams. Throws an OutOfMemoryError.
  Allocation reserve(std::int64_t bytes, Memory memory = Memory::device);
  /// The bytes that freed tensors have left for later ones.
  std::int64_t idle_bytes() const;
  void release_idle_blocks() noexcept;

 private:
  /// The freed blocks that can stand in for one another.
  struct Bin {
    std::int64_t bytes;
    Stream stream;
    Memory memory;
    bool operator==(const Bin&) const = default;
  };
  struct BinHash {
    std::size_t operator()(const Bin& bin) const;
  };

  void* take_block(const Bin& bin);
  void return_block(const Bin& bin, void* block) noexcept;
  void* allocate_or_throw(std::int64_t bytes, Memory memory);
  void transfer(const Tensor& from, const Tensor& to, Stream stream);
  void copy_on_device(const Tensor& from, const Tensor& to, Stream stream);
  void hold_until_synchronized(const Tensor& pinned, Stream stream);

  std::shared_ptr<Driver> driver_;
  StreamPool streams_{*driver_};
  /// False where freed memory should become invalid at once, so that stale pointers show.
  bool recycles_;

  mutable std::mutex mutex_;
  std::unordered_map<Bin, std::vector<void*>, BinHash> idle_;
  std::int64_t idle_bytes_ = 0;
  /// Pinned tensors that queued copies still use. The host does not wait its turn on a stream, so they must
  /// not be recycled before it has synchronized.
  std::unordered_map<Stream, std::vector<Tensor>> in_transit_;
  std::atomic<bool> any_in_transit_ = false;

  std::once_flag copier_made_;
  std::unique_ptr<StridedCopier> copier_;
};

}  // namespace ingot::gpu
