#pragma once

#include <mutex>

#include "targets/gpu/device/driver.h"
#include "targets/hip/api.h"
#include "targets/hip/hip_toolchain.h"

namespace ingot::hip {

/// Early releases of ROCm 6 know the default stream only as null.
inline ihipStream_t* as_hip(Stream stream) {
  return stream == stream_legacy ? nullptr : reinterpret_cast<ihipStream_t*>(stream);
}

/// What the self-test falls back through. `basic` leaves out Chip::direct_loads and Chip::converts_codes.
enum class MatrixInstructions : std::uint8_t { all, basic, none };

int count_devices();

/// One AMD GPU.
class HipDriver final : public gpu::Driver {
 public:
  HipDriver(int ordinal, MatrixInstructions instructions);

  std::string platform() const override { return "hip"; }
  int ordinal() const override { return ordinal_; }
  std::string device_name() const override { return name_; }
  const gpu::Chip& chip() const override { return toolchain_->chip(); }
  std::int64_t cache_bytes() const override { return cache_bytes_; }
  std::shared_ptr<const gpu::Toolchain> toolchain() override { return toolchain_; }
  std::string compiler_name() const { return toolchain_->compiler_name(); }
  std::shared_ptr<const gpu::KernelProvider> vendor_provider() const override { return vendor_; }

  bool enter() noexcept override;
  void leave() noexcept override;

  void* allocate(std::int64_t bytes, Memory memory) override;
  void release(void* data, Memory memory) noexcept override;
  bool is_pinned(const void* address) override;
  void copy(const void* from, void* to, std::int64_t bytes, gpu::CopyDirection direction,
            Stream stream) override;
  void fill(void* data, std::uint8_t value, std::int64_t bytes, Stream stream) override;

  Stream create_stream() override { return create_stream_with(stream_non_blocking); }
  Stream create_ordered_stream() override { return create_stream_with(stream_default); }
  void destroy_stream(Stream stream) noexcept override;
  void synchronize(Stream stream) override;
  bool drain() noexcept override;
  gpu::StreamIdentity identify(Stream stream) override;
  std::unique_ptr<gpu::Event> create_event() override;
  void call_on_host(Stream stream, void (*function)(void*), void* argument) override;
  void give_to_graph(Stream stream, std::shared_ptr<void> token) override;
  void beside_capture(const std::function<void()>& work) override;
  double time(Stream stream, const std::function<void()>& queue) override;
  bool times_by_replay() const override { return false; }

  std::unique_ptr<gpu::Function> load(const std::string& code, const std::string& symbol) override;
  void launch(const gpu::KernelStart& kernel, Stream stream, bool dependent) override;
  std::unique_ptr<gpu::GraphCapture> begin_graph_capture() override;

  /// Held while a library's call is captured, and while waiting for the whole device, which would spoil that.
  std::recursive_mutex& capture_mutex() { return capture_mutex_; }

 private:
  Stream create_stream_with(unsigned flags);

  const Api& api_;
  int ordinal_;
  std::string name_;
  std::int64_t cache_bytes_ = 0;
  std::shared_ptr<const HipToolchain> toolchain_;
  std::shared_ptr<const gpu::KernelProvider> vendor_;
  std::recursive_mutex capture_mutex_;
};

/// A kernel's start as HIP describes it. It points to `parameter`, which this sets. Throws an
/// UnsupportedError for a grid that is too large.
KernelNode describe_start(const gpu::KernelStart& kernel, void*& parameter);

/// A HIP graph.
std::unique_ptr<gpu::GraphCapture> make_graph_capture(HipDriver& driver);

/// The kind of memory at any address. Throws an InputError if it belongs to a GPU other than `ordinal`.
Memory memory_at(const void* address, int ordinal);
/// The thread's GPU.
int current_device();
/// In bytes, on the thread's GPU.
std::int64_t free_memory();

}  // namespace ingot::hip
