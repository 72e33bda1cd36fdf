// The memory of GPUs, as ONNX Runtime sees it: for I/O binding.
#pragma once

#include <list>
#include <mutex>
#include <unordered_map>

#include "api.h"
#include "ingot/device.h"

namespace ingot::ort {

/// Whether an allocator keeps freed memory for later, which is safe only for work on the default stream.
enum class Recycling : std::uint8_t { off, on };

/// One GPU, and ONNX Runtime's allocator for it. The GPU is opened only when it is first used.
class Gpu : public OrtAllocator {
 public:
  Gpu(std::string platform, std::uint32_t vendor, int ordinal, Recycling recycling);

  const std::shared_ptr<Device>& device();
  bool has(const OrtMemoryDevice* memory) const;

  const std::string platform;
  const int ordinal;
  const Owned<OrtHardwareDevice> hardware;
  const Owned<OrtMemoryInfo> memory_info;

 private:
  void* allocate(std::size_t bytes) noexcept;
  void release(void* address) noexcept;

  const Recycling recycling_;
  std::shared_ptr<Device> device_;
  std::mutex mutex_;
  std::unordered_map<void*, std::shared_ptr<void>> blocks_;
};

/// The machine's GPUs, and the copies to and from them.
class Gpus : public OrtDataTransferImpl {
 public:
  explicit Gpus(Recycling recycling);

  std::list<Gpu> list;
  /// Null if no GPU has this memory.
  Gpu* find(const OrtMemoryDevice* memory);
  /// The GPU that holds the value, or null for the host.
  std::shared_ptr<Device> holder_of(const OrtValue* value);
  /// The value's memory, wherever it lies.
  Tensor bytes_of(const OrtValue* value);
};

}  // namespace ingot::ort
