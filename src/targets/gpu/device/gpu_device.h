#pragma once

#include <atomic>
#include <map>
#include <mutex>

#include "targets/gpu/device/stream_order.h"
#include "tensor/device.h"
#include "weights/weight_store.h"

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
  CachingAllocator& blocks() { return blocks_; }
  StreamOrder& order() { return order_; }
  WeightStore& weights() { return weights_; }

  std::string platform() const override { return driver_->platform(); }
  int ordinal() const override { return driver_->ordinal(); }
  Tensor allocate(DType dtype, const Extents& shape, Memory memory, Stream stream) override;
  void copy(const Tensor& from, const Tensor& to, Stream stream) override;
  void synchronize(Stream stream) override;

  /// For memory that is kept for long, or that moves between streams. Throws an OutOfMemoryError.
  Allocation reserve(std::int64_t bytes, Memory memory = Memory::device);
  /// As `copy` from the host, but from a copy of its own: `from` has been read when this returns even if it
  /// is pinned, and a capture gets the values that it has now.
  void send_snapshot(const Tensor& from, const Tensor& to, Stream stream, const StreamIdentity& identity);

  /// The bytes that freed tensors have left for later ones.
  std::int64_t idle_bytes() const { return blocks_.idle_bytes(); }
  void release_idle_blocks() noexcept { blocks_.release_idle(); }

 private:
  void transfer(const Tensor& from, const Tensor& to, Stream stream);
  void copy_on_device(const Tensor& from, const Tensor& to, Stream stream);
  void hold_until_synchronized(const Tensor& pinned, Stream stream);

  std::shared_ptr<Driver> driver_;
  StreamPool streams_{*driver_};
  CachingAllocator blocks_{*driver_};
  StreamOrder order_{*driver_, blocks_, streams_};
  WeightStore weights_;
  /// False where freed memory should become invalid at once, so that stale pointers show.
  bool recycles_;

  std::mutex mutex_;
  /// Pinned tensors that queued copies still use. The host does not wait its turn on a stream, so they must
  /// not be recycled before it has synchronized.
  std::map<StreamIdentity, std::vector<Tensor>> in_transit_;
  std::atomic<bool> any_in_transit_ = false;

  std::once_flag copier_made_;
  std::unique_ptr<StridedCopier> copier_;
};

}  // namespace ingot::gpu
