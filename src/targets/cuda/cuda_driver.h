#pragma once

#include <mutex>

#include "targets/cuda/api.h"
#include "targets/gpu/device/driver.h"

namespace ingot::cuda {

inline CUstream as_cuda(Stream stream) { return reinterpret_cast<CUstream>(stream); }

int count_devices();
/// Starts nothing on the GPU. Throws a DeviceError if there is no such GPU, or it is too old.
gpu::Chip chip_of_device(int ordinal);

/// One NVIDIA GPU, through its primary context, which PyTorch and the vendor's libraries use too.
class CudaDriver final : public gpu::Driver {
 public:
  explicit CudaDriver(int ordinal);

  std::string platform() const override { return "cuda"; }
  int ordinal() const override { return ordinal_; }
  std::string device_name() const override { return name_; }
  const gpu::Chip& chip() const override { return chip_; }
  std::int64_t cache_bytes() const override { return cache_bytes_; }
  std::shared_ptr<const gpu::Toolchain> toolchain() override;
  std::shared_ptr<const gpu::KernelProvider> vendor_provider() const override;

  bool enter() noexcept override;
  void leave() noexcept override;

  void* allocate(std::int64_t bytes, Memory memory) override;
  void release(void* data, Memory memory) noexcept override;
  bool is_pinned(const void* address) override;
  void copy(const void* from, void* to, std::int64_t bytes, gpu::CopyDirection direction,
            Stream stream) override;
  void fill(void* data, std::uint8_t value, std::int64_t bytes, Stream stream) override;

  Stream create_stream() override;
  Stream create_ordered_stream() override;
  void destroy_stream(Stream stream) noexcept override;
  void synchronize(Stream stream) override;
  bool drain() noexcept override;
  gpu::StreamIdentity identify(Stream stream) override;
  std::unique_ptr<gpu::Event> create_event() override;
  void call_on_host(Stream stream, void (*function)(void*), void* argument) override;
  void give_to_graph(Stream stream, std::shared_ptr<void> token) override;
  void beside_capture(const std::function<void()>& work) override;
  double time(Stream stream, const std::function<void()>& queue) override;

  std::unique_ptr<gpu::Function> load(const std::string& code, const std::string& symbol) override;
  void launch(const gpu::KernelStart& kernel, Stream stream, bool dependent) override;
  std::unique_ptr<gpu::GraphCapture> begin_graph_capture() override;
  void begin_range(const char* name) override;
  void end_range() noexcept override;

  /// Held while a stream is captured, and by whatever waits for the whole device, which would break the
  /// capture.
  std::recursive_mutex& capture_mutex() { return capture_mutex_; }

 private:
  Stream create_stream_with(unsigned flags);

  const Api& api_;
  int ordinal_;
  CUcontext context_ = nullptr;
  std::string name_;
  gpu::Chip chip_;
  std::int64_t cache_bytes_ = 0;
  std::recursive_mutex capture_mutex_;
};

/// The handle of a function that a CudaDriver has loaded.
CUfunction handle_of(const gpu::Function& function);

/// A CUDA graph.
std::unique_ptr<gpu::GraphCapture> make_graph_capture(CudaDriver& driver);

}  // namespace ingot::cuda
