#include "targets/gpu/gpu_device.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "base/check.h"
#include "base/hash.h"
#include "targets/gpu/settings.h"
#include "targets/gpu/staged_transfer.h"
#include "targets/gpu/strided_copier.h"

namespace ingot::gpu {
namespace {

/// When more than this lies idle and still no block fits, the sizes in use have changed, and it all goes
/// back.
constexpr std::int64_t most_idle_bytes = std::int64_t{2} << 30;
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

GpuDevice::~GpuDevice() { release_idle_blocks(); }

std::size_t GpuDevice::BinHash::operator()(const Bin& bin) const {
  return hash_combine(bin.bytes + static_cast<int>(bin.memory), bin.stream);
}

Tensor GpuDevice::allocate(DType dtype, const Extents& shape, Memory memory, Stream stream) {
  INGOT_CHECK(memory != Memory::host);
  auto bytes = static_cast<std::int64_t>(size_of(dtype));
  for (const std::int64_t size : shape) bytes = checked_mul(bytes, size);
  std::shared_ptr<GpuDevice> self = shared_from_this();
  Allocation owner;
  if (recycles_) {
    // Idle pinned memory has no work queued on it, so any stream may have it.
    const Bin bin = {block_size(bytes), memory == Memory::device ? stream : 0, memory};
    owner = Allocation(take_block(bin), [self, bin](void* block) { self->return_block(bin, block); });
  } else {
    owner = reserve(bytes, memory);
  }
  void* data = owner.get();
  return {dtype, shape, {}, data, std::move(owner), memory, std::move(self)};
}

Allocation GpuDevice::reserve(std::int64_t bytes, Memory memory) {
  return {allocate_or_throw(std::max<std::int64_t>(bytes, 1), memory),
          [driver = driver_, memory](void* data) { driver->release(data, memory); }};
}

std::int64_t GpuDevice::idle_bytes() const {
  const std::lock_guard lock(mutex_);
  return idle_bytes_;
}

void* GpuDevice::take_block(const Bin& bin) {
  {
    const std::lock_guard lock(mutex_);
    const auto found = idle_.find(bin);
    if (found != idle_.end() && !found->second.empty()) {
      void* block = found->second.back();
      found->second.pop_back();
      idle_bytes_ -= bin.bytes;
      return block;
    }
  }
  if (idle_bytes() > most_idle_bytes) release_idle_blocks();
  return allocate_or_throw(bin.bytes, bin.memory);
}

void GpuDevice::return_block(const Bin& bin, void* block) noexcept {
  const std::lock_guard lock(mutex_);
  idle_[bin].push_back(block);
  idle_bytes_ += bin.bytes;
}

void* GpuDevice::allocate_or_throw(std::int64_t bytes, Memory memory) {
  if (void* data = driver_->allocate(bytes, memory)) return data;
  release_idle_blocks();
  if (void* data = driver_->allocate(bytes, memory)) return data;
  fail<OutOfMemoryError>("cannot allocate {} bytes of {} memory for {} device {} ({})", bytes,
                         memory == Memory::device ? "device" : "pinned", platform(), ordinal(),
                         driver_->device_name());
}

void GpuDevice::release_idle_blocks() noexcept {
  std::unique_lock lock(mutex_);
  const auto idle = std::exchange(idle_, {});
  idle_bytes_ = 0;
  lock.unlock();
  for (const auto& [bin, blocks] : idle) {
    for (void* block : blocks) driver_->release(block, bin.memory);
  }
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
  if (is_here(from) && is_here(to)) return copy_on_device(from, to, stream);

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
  if (!from.is_dense()) copy_on_device(from, dense_here, stream);
  if (is_dense_on_host(to)) return transfer(dense_here, to, stream);
  const Tensor staged = Tensor::empty(to.dtype(), to.shape());
  transfer(dense_here, staged, stream);
  ingot::copy(staged, to);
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
  std::unique_lock lock(mutex_);
  std::vector<Tensor>& held = in_transit_[stream];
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
    const std::lock_guard lock(mutex_);
    if (auto held = in_transit_.extract(stream)) arriving = std::move(held.mapped());
    any_in_transit_ = !in_transit_.empty();
  }
  driver_->synchronize(stream);
}

}  // namespace ingot::gpu
