#include "api/addresses.h"

#include "base/check.h"
#include "targets/cuda/addresses.h"
#include "targets/gpu/device/gpu_device.h"
#include "targets/hip/hip_driver.h"
#include "targets/sim/processor.h"

namespace ingot {
namespace {

gpu::Driver& driver_of(Device& device) { return dynamic_cast<gpu::GpuDevice&>(device).driver(); }

}  // namespace

Memory memory_at(Device& device, const void* address) {
  const gpu::OnDevice scope(driver_of(device));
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
  driver_of(device).drain();
  device.synchronize(0);  // Reports any failure.
}

}  // namespace ingot
