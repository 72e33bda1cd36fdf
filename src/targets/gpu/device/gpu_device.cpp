#include "targets/gpu/device/gpu_device.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "base/check.h"
#include "targets/gpu/device/staged_transfer.h"
#include "targets/gpu/device/strided_copier.h"
#include "targets/gpu/settings.h"

namespace ingot::gpu {
namespace {

/// A caller who never synchronizes is made to after this many pinned copies.
constexpr std::size_t most_in_transit = 256;

/// Below this size the driver's own staging, on one thread, is as quick.
constexpr std::int64_t least_staged_bytes = 2 << 20;

bool is_worth_staging(const Tensor& tensor) {
  return tensor.memory() == Memory::host && tensor.bytes() >= least_staged_bytes;
}

/// Eight sizes to each doubling: at most an eighth is wasted, and nearby sizes share blocks.
std::int64_t block_size(std::int64_t bytes) {
  const auto step = static_cast<std::int64_t>(std::bit_floor(static_cast<std::uint64_t>(bytes)) / 8);
  const std::int64_t granule = std::max<std::int64_t>(step, 512);
  return checked_mul(divide_up(std::max<std::int64_t>(bytes, 1), granule), granule);
}

}  // namespace

GpuDevice::GpuDevice(std::shared_ptr<Driver> driver)
    : driver_(std::move(driver)), recycles_(!platform_settings(driver_->platform()).isolate_buffers) {}

GpuDevice::~GpuDevice() = default;

Tensor GpuDevice::allocate(DType dtype, const Extents& shape, Memory memory, Stream stream) {
  INGOT_CHECK(memory != Memory::host);
  auto bytes = static_cast<std::int64_t>(size_of(dtype));
  for (const std::int64_t size : shape) bytes = checked_mul(bytes, size);
  std::shared_ptr<GpuDevice> self = shared_from_this();
  Allocation owner;
  if (recycles_) {
    // Idle pinned memory has no work queued on it, so any stream may have it.
    const CachingAllocator::Bin bin = {block_size(bytes), memory,
                                       memory == Memory::device ? driver_->identify(stream) : no_stream};
    owner = Allocation(blocks_.take(bin, stream), TrackedMemory{{self, &blocks_}, bin});
  } else {
    const Allocation reserved = reserve(bytes, memory);
    owner = Allocation(reserved.get(), TrackedMemory{.foreign = reserved});
  }
  void* data = owner.get();
  return {dtype, shape, {}, data, std::move(owner), memory, std::move(self)};
}

Allocation GpuDevice::reserve(std::int64_t bytes, Memory memory) {
  return {blocks_.allocate(std::max<std::int64_t>(bytes, 1), memory),
          [driver = driver_, memory](void* data) { driver->release(data, memory); }};
}

void GpuDevice::copy(const Tensor& from, const Tensor& to, Stream stream) {
  if (from.dtype() != to.dtype() || from.shape() != to.shape())
    fail<InputError>("cannot copy {} to {}", from, to);
  if (from.elements() == 0) return;
  const auto is_here = [&](const Tensor& tensor) {
    return !tensor.on_host() && tensor.device().get() == this;
  };
  const auto is_dense_on_host = [](const Tensor& tensor) { return tensor.on_host() && tensor.is_dense(); };
  INGOT_CHECK(is_here(from) || is_here(to));
  if (is_here(to)) {
    order_.follow_writer(to, stream);
    forget_failed_writer(to);
  }
  if (is_here(from) && is_here(to)) {
    order_.follow_writer(from, stream);
    return copy_on_device(from, to, stream);
  }

  const Tensor& here = is_here(from) ? from : to;
  const Tensor dense_here =
      here.is_dense() ? here : allocate(here.dtype(), here.shape(), Memory::device, stream);
  if (is_here(to)) {
    if (is_worth_staging(from)) {
      send_staged(*this, {{from, dense_here.data_as<char>()}}, stream);
    } else {
      transfer(from.to_host().dense(), dense_here, stream);
    }
    if (!to.is_dense()) copy_on_device(dense_here, to, stream);
    return;
  }
  order_.follow_writer_for_host(from);
  if (!from.is_dense()) copy_on_device(from, dense_here, stream);
  if (is_dense_on_host(to)) return transfer(dense_here, to, stream);
  const Tensor staged = Tensor::empty(to.dtype(), to.shape());
  transfer(dense_here, staged, stream);
  ingot::copy(staged, to);
}

void GpuDevice::send_snapshot(const Tensor& from, const Tensor& to, Stream stream,
                              const StreamIdentity& identity) {
  Tensor snapshot;
  if (identity.is_capturing()) {
    // Not from the cache, which may wait for the device.
    const Allocation memory = reserve(from.bytes(), Memory::pinned);
    snapshot = Tensor(from.dtype(), from.shape(), {}, memory.get(), memory);
  } else if (from.bytes() >= least_staged_bytes) {
    // Staging as much would wait for the stream too.
    if (from.is_dense() && to.is_dense()) {
      transfer(from, to, stream);
    } else {
      copy(from, to, stream);
    }
    return synchronize(stream);
  } else {
    snapshot = allocate(from.dtype(), from.shape(), Memory::pinned, stream);
  }
  ingot::copy(from, snapshot);
  const Tensor dense = to.is_dense() ? to : allocate(to.dtype(), to.shape(), Memory::device, stream);
  driver_->copy(snapshot.data(), dense.data(), snapshot.bytes(), CopyDirection::to_device, stream);
  order_.hold({snapshot}, stream, identity);
  if (!to.is_dense()) copy_on_device(dense, to, stream);
}

void GpuDevice::transfer(const Tensor& from, const Tensor& to, Stream stream) {
  if (is_worth_staging(to))
    return fetch_staged(*this, from.data_as<char>(), to.data_as<char>(), to.bytes(), stream);
  const bool upload = from.on_host();
  driver_->copy(from.data(), to.data(), from.bytes(),
                upload ? CopyDirection::to_device : CopyDirection::to_host, stream);
  const Tensor& host = upload ? from : to;
  if (host.memory() == Memory::pinned) hold_until_synchronized(host, stream);
}

void GpuDevice::copy_on_device(const Tensor& from, const Tensor& to, Stream stream) {
  if (from.is_dense() && to.is_dense()) {
    return driver_->copy(from.data(), to.data(), from.bytes(), CopyDirection::on_device, stream);
  }
  std::call_once(copier_made_, [&] { copier_ = std::make_unique<StridedCopier>(*driver_); });
  copier_->copy(from, to, stream);
}

void GpuDevice::hold_until_synchronized(const Tensor& pinned, Stream stream) {
  const StreamIdentity identity = driver_->identify(stream);
  std::unique_lock lock(mutex_);
  std::vector<Tensor>& held = in_transit_[identity];
  held.push_back(pinned);
  any_in_transit_ = true;
  const bool too_many = held.size() >= most_in_transit;
  lock.unlock();
  if (too_many) synchronize(stream);
}

void GpuDevice::synchronize(Stream stream) {
  // Taken first, since the wait does not cover what other threads queue during it.
  std::vector<Tensor> arriving;
  if (any_in_transit_) {
    const StreamIdentity identity = driver_->identify(stream);
    const std::lock_guard lock(mutex_);
    if (auto held = in_transit_.extract(identity)) arriving = std::move(held.mapped());
    any_in_transit_ = !in_transit_.empty();
  }
  driver_->synchronize(stream);
  order_.release_finished();
}

}  // namespace ingot::gpu
