// The memory of GPUs, as ONNX Runtime sees it: for I/O binding.
#pragma once

#include <list>
#include <mutex>
#include <unordered_map>

#include "api.h"
#include "tensor/device.h"

namespace ingot::ort {

/// One GPU, and ONNX Runtime's allocator for it. The GPU is opened only when it is first used.
class Gpu : public OrtAllocator {
 public:
  Gpu(std::string platform, std::uint32_t vendor, int ordinal);

  const std::shared_ptr<Device>& device();
  bool has(const OrtMemoryDevice* memory) const;

  const std::string platform;
  const int ordinal;
  const Owned<OrtHardwareDevice> hardware;
  const Owned<OrtMemoryInfo> memory_info;

 private:
  void* allocate(std::size_t bytes) noexcept;
  void release(void* address) noexcept;

  std::shared_ptr<Device> device_;
  std::mutex mutex_;
  std::unordered_map<void*, Tensor> blocks_;
};

/// The machine's GPUs, and the copies to and from them.
class Gpus : public OrtDataTransferImpl {
 public:
  Gpus();

  std::list<Gpu> list;
  /// Null if no GPU has this memory.
  Gpu* find(const OrtMemoryDevice* memory);
  /// The GPU that holds the value, or null for the host.
  std::shared_ptr<Device> holder_of(const OrtValue* value);

 private:
  Tensor bytes_of(const OrtValue* value);
};

}  // namespace ingot::ort
