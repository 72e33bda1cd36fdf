#include "devices.h"

#include <fmt/core.h>

#include "ingot/program.h"
#include "messages.h"

namespace ingot::ort {
namespace {

struct Platform {
  const char* name;
  /// The number that PCI, and so ONNX Runtime, knows its maker by.
  std::uint32_t vendor;
};

constexpr Platform platforms[] = {{"cuda", 0x10de}, {"hip", 0x1002}};

bool is_host(const OrtMemoryDevice* memory) {
  return ep_api->MemoryDevice_GetDeviceType(memory) == OrtMemoryInfoDeviceType_CPU ||
         ep_api->MemoryDevice_GetMemoryType(memory) == OrtDeviceMemoryType_HOST_ACCESSIBLE;
}

}  // namespace

Gpu::Gpu(std::string platform_name, std::uint32_t vendor, int number, Recycling recycling)
    : OrtAllocator{.version = api_version},
      platform(std::move(platform_name)),
      ordinal(number),
      hardware(get<OrtHardwareDevice*>(ep_api->CreateHardwareDevice, OrtHardwareDeviceType_GPU, vendor,
                                       ordinal, platform.c_str(), nullptr),
               ep_api->ReleaseHardwareDevice),
      memory_info(get<OrtMemoryInfo*>(api->CreateMemoryInfo_V2, "Ingot", OrtMemoryInfoDeviceType_GPU, vendor,
                                      ordinal, OrtDeviceMemoryType_DEFAULT, 0, OrtDeviceAllocator),
                  api->ReleaseMemoryInfo),
      recycling_(recycling) {
  Alloc = [](OrtAllocator* self, std::size_t bytes) { return static_cast<Gpu*>(self)->allocate(bytes); };
  Reserve = Alloc;
  Free = [](OrtAllocator* self, void* address) { static_cast<Gpu*>(self)->release(address); };
  Info = [](const OrtAllocator* self) -> const OrtMemoryInfo* {
    return static_cast<const Gpu*>(self)->memory_info.get();
  };
}

const std::shared_ptr<Device>& Gpu::device() {
  const std::lock_guard lock(mutex_);
  if (!device_) device_ = open_device(platform, ordinal);
  return device_;
}

bool Gpu::has(const OrtMemoryDevice* memory) const {
  const OrtMemoryDevice* own = ep_api->MemoryInfo_GetMemoryDevice(memory_info.get());
  return !is_host(memory) &&
         ep_api->MemoryDevice_GetVendorId(memory) == ep_api->MemoryDevice_GetVendorId(own) &&
         ep_api->MemoryDevice_GetDeviceId(memory) == ordinal;
}

void* Gpu::allocate(std::size_t bytes) noexcept {
  try {
    Device& gpu = *device();
    const auto size = static_cast<std::int64_t>(bytes);
    const std::shared_ptr<void> block = recycling_ == Recycling::on
                                            ? allocate_tensor(gpu, DType::u8, {size}).owner()
                                            : allocate_bytes(gpu, size);
    const std::lock_guard lock(mutex_);
    return blocks_.emplace(block.get(), block).first->first;
  } catch (const std::exception& error) {
    report(LogLevel::error, "{}", error.what());
    return nullptr;
  }
}

void Gpu::release(void* address) noexcept {
  const std::lock_guard lock(mutex_);
  blocks_.erase(address);
}

Gpus::Gpus(Recycling recycling) : OrtDataTransferImpl{.ort_version_supported = api_version} {
  for (const Platform& platform : platforms) {
    for (int ordinal = 0, count = count_devices(platform.name); ordinal < count; ++ordinal)
      list.emplace_back(platform.name, platform.vendor, ordinal, recycling);
  }
#ifdef INGOT_SIMULATOR
  constexpr std::uint32_t nobody = 0xffff;
  list.emplace_back("sim", nobody, 0, recycling);
#endif

  Release = [](OrtDataTransferImpl*) noexcept {};
  CanCopy = [](const OrtDataTransferImpl* base, const OrtMemoryDevice* from,
               const OrtMemoryDevice* to) noexcept {
    auto& self = *static_cast<Gpus*>(const_cast<OrtDataTransferImpl*>(base));
    const auto is_known = [&](const OrtMemoryDevice* memory) {
      return is_host(memory) || self.find(memory) != nullptr;
    };
    return is_known(from) && is_known(to) && !(is_host(from) && is_host(to));
  };
  CopyTensors = [](OrtDataTransferImpl* base, const OrtValue** from, OrtValue** to, OrtSyncStream**,
                   std::size_t count) noexcept {
    auto& self = *static_cast<Gpus*>(base);
    return guarded([&] {
      for (std::size_t i = 0; i < count; ++i) {
        const Tensor destination = self.bytes_of(to[i]);
        copy(self.bytes_of(from[i]), destination);
        report(LogLevel::debug, "ONNX Runtime had {} bytes copied to the {}", destination.bytes(),
               destination.device() ? "GPU" : "host");
      }
    });
  };
}

Gpu* Gpus::find(const OrtMemoryDevice* memory) {
  for (Gpu& gpu : list) {
    if (gpu.has(memory)) return &gpu;
  }
  return nullptr;
}

std::shared_ptr<Device> Gpus::holder_of(const OrtValue* value) {
  const OrtMemoryDevice* memory = ep_api->Value_GetMemoryDevice(value);
  if (is_host(memory)) return nullptr;
  Gpu* gpu = find(memory);
  if (gpu == nullptr) {
    throw InputError(
        fmt::format("a tensor is on device {} of the vendor {:#x}, which is none of Ingot's GPUs",
                    ep_api->MemoryDevice_GetDeviceId(memory), ep_api->MemoryDevice_GetVendorId(memory)));
  }
  return gpu->device();
}

Tensor Gpus::bytes_of(const OrtValue* value) {
  const std::shared_ptr<Device> device = holder_of(value);
  return {DType::u8,
          {static_cast<std::int64_t>(get<std::size_t>(api->GetTensorSizeInBytes, value))},
          {},
          const_cast<void*>(get<const void*>(api->GetTensorData, value)),
          std::make_shared<char>(),
          device ? Memory::device : Memory::host,
          device};
}

}  // namespace ingot::ort
