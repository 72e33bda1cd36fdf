#include "ingot/device.h"

#include "base/check.h"
#include "targets/cuda/addresses.h"
#include "targets/gpu/device/gpu_device.h"
#include "targets/hip/hip_driver.h"
#include "targets/sim/sm.h"

namespace ingot {
namespace {

gpu::GpuDevice& gpu_of(Device& device) { return dynamic_cast<gpu::GpuDevice&>(device); }

}  // namespace

int current_device(const std::string& target) {
  return target == "hip" ? hip::current_device() : target == "cuda" ? cuda::current_device() : 0;
}

DeviceId id_of(const Device& device) { return {device.platform(), device.ordinal()}; }

Tensor allocate_tensor(Device& device, DType dtype, const Extents& shape, Memory memory) {
  return device.allocate(dtype, shape, memory, 0);
}

std::shared_ptr<void> allocate_bytes(Device& device, std::int64_t bytes) {
  return gpu_of(device).reserve(bytes);
}

std::shared_ptr<void> open_stream(const std::shared_ptr<Device>& device) {
  gpu::Driver& driver = gpu_of(*device).driver();
  const gpu::OnDevice scope(driver);
  return {gpu::at_address(driver.create_stream()),
          [device, &driver](void* stream) { driver.destroy_stream(reinterpret_cast<Stream>(stream)); }};
}

Memory memory_at(Device& device, const void* address) {
  const gpu::OnDevice scope(gpu_of(device).driver());
  if (device.platform() == "cuda") return cuda::memory_at(address, device.ordinal());
  if (device.platform() == "hip") return hip::memory_at(address, device.ordinal());
#ifdef INGOT_SIMULATOR
  if (device.platform() == "sim") {
    try {
      sim::device_memory().check_range(address, 1);
      return Memory::device;
    } catch (const DeviceError&) {
      return Memory::host;
    }
  }
#endif
  fail<UnsupportedError>("raw addresses cannot be looked up on {}", device.platform());
}

void synchronize_all_streams(Device& device) {
  gpu_of(device).driver().drain();
  device.synchronize(0);  // Reports any failure.
}

StreamRelation follow_stream(Device& device, std::uintptr_t producer, std::uintptr_t consumer) {
  if (producer == consumer) return StreamRelation::ordered;
  gpu::GpuDevice& gpu = gpu_of(device);
  const gpu::OnDevice scope(gpu.driver());
  const gpu::StreamIdentity theirs = gpu.driver().identify(producer);
  const gpu::StreamIdentity ours = gpu.driver().identify(consumer);
  if (theirs.is_capturing() && theirs.capture != ours.capture) return StreamRelation::captured;
  // A capture runs nothing, and cannot depend on work outside it.
  if (theirs == ours || theirs.capture != ours.capture) return StreamRelation::ordered;
  gpu.order().record_event(producer)->precede(consumer);
  return StreamRelation::joined;
}

Tensor import_tensor(const Tensor& foreign) {
  return foreign.on_host() ? foreign : gpu::as_unordered(foreign);
}

void export_tensor(const Tensor& tensor, std::optional<std::uintptr_t> stream) {
  if (tensor.on_host()) return;
  gpu::GpuDevice& device = gpu_of(*tensor.device());
  constexpr auto unknown = static_cast<Stream>(-1);
  if (stream) device.order().follow_writer(tensor, *stream);
  gpu::mark_exposed(tensor);
  device.order().protect(tensor, stream.value_or(unknown),
                         stream ? device.driver().identify(*stream) : gpu::no_stream);
}

}  // namespace ingot
