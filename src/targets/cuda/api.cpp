#include "targets/cuda/api.h"

#include "base/check.h"

namespace ingot::cuda {
namespace {

std::string explain(const Api& driver, CUresult result) {
  const char* name = nullptr;
  const char* meaning = nullptr;
  driver.cuGetErrorName(result, &name);
  driver.cuGetErrorString(result, &meaning);
  if (name == nullptr || meaning == nullptr) return text("CUDA error {}", static_cast<int>(result));
  return text("{} ({})", meaning, name);
}

Api start_driver() {
  const std::optional<SharedLibrary> library = SharedLibrary::find({"libcuda.so.1"});
  if (!library)
    fail<DeviceError>("the target 'cuda' needs an NVIDIA GPU, but there is no GPU driver (libcuda.so.1)");
  Api driver = {*library};
  if (const CUresult result = driver.cuInit(0); result != CUDA_SUCCESS) {
    fail<DeviceError>("the target 'cuda' needs an NVIDIA GPU, but the driver finds no GPU to use: {}",
                      explain(driver, result));
  }
  int version = 0;
  driver.cuDriverGetVersion(&version);
  if (version / 1000 < CUDA_VERSION / 1000) {
    fail<DeviceError>("the GPU's driver is for CUDA {}.{}, but Ingot needs one for CUDA {} or later",
                      version / 1000, version % 1000 / 10, CUDA_VERSION / 1000);
  }
  return driver;
}

}  // namespace

const Api& api() {
  static const Api driver = start_driver();
  return driver;
}

void throw_failure(CUresult result, const char* action) {
  if (result == CUDA_ERROR_OUT_OF_MEMORY)
    fail<OutOfMemoryError>("{} failed: the GPU is out of memory", action);
  fail<DeviceError>("{} failed: {}", action, explain(api(), result));
}

}  // namespace ingot::cuda
