#include "targets/cuda/cuda_target.h"

#include <map>
#include <mutex>

#include "base/check.h"
#include "targets/cuda/chips.h"
#include "targets/cuda/cuda_driver.h"
#include "targets/cuda/nvrtc_toolchain.h"
#include "targets/gpu/gpu_target.h"

namespace ingot {
namespace {

std::shared_ptr<gpu::GpuDevice> open_gpu(int ordinal) {
  static std::mutex mutex;
  // Never destroyed, since the driver may shut down before statics are.
  static auto& devices = *new std::map<int, std::shared_ptr<gpu::GpuDevice>>;
  const std::lock_guard lock(mutex);
  if (!devices.contains(ordinal)) {
    devices.emplace(ordinal, std::make_shared<gpu::GpuDevice>(std::make_shared<cuda::CudaDriver>(ordinal)));
  }
  return devices.at(ordinal);
}

}  // namespace

int count_cuda_devices() { return cuda::count_devices(); }

void require_cuda_device(int ordinal) { cuda::make_nvrtc_toolchain(cuda::chip_of_device(ordinal)); }

std::unique_ptr<Target> make_cuda_target(const Options& options, Counters& counters) {
  const std::size_t colon = options.target.find(':');
  if (colon == std::string::npos)
    return std::make_unique<gpu::GpuTarget>(open_gpu(options.device), options, counters);
  const gpu::Chip chip = cuda::chip_named(options.target.substr(colon + 1));
  return std::make_unique<gpu::GpuTarget>("cuda", cuda::make_nvrtc_toolchain(chip), options, counters);
}

}  // namespace ingot
