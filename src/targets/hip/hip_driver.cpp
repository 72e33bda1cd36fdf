#include "targets/hip/hip_driver.h"

#include <atomic>

#include "base/check.h"
#include "targets/hip/vendor/hipblaslt.h"

namespace ingot::hip {
namespace {

/// The devices that this thread's calls of `enter` have displaced.
thread_local std::vector<int> displaced_devices;

class HipFunction final : public gpu::Function {
 public:
  HipFunction(HipDriver& driver, std::string code) : driver_(driver), code_(std::move(code)) {
    check(api().hipModuleLoadData(&module, code_.data()), "loading a kernel");
  }
  HipFunction(const HipFunction&) = delete;
  HipFunction& operator=(const HipFunction&) = delete;
  ~HipFunction() override {
    const gpu::OnDevice scope(driver_);
    driver_.drain();
    handled(api().hipModuleUnload(module));
  }

  ihipModule_t* module = nullptr;
  ihipModuleSymbol_t* handle = nullptr;

 private:
  HipDriver& driver_;
  /// HIP does not promise to copy it.
  std::string code_;
};

/// While it lives, a capture elsewhere in the process neither forbids this thread's allocations and waits nor
/// is spoiled by them.
class BesideCapture {
 public:
  BesideCapture() { handled(api().hipThreadExchangeStreamCaptureMode(&other_)); }
  BesideCapture(const BesideCapture&) = delete;
  BesideCapture& operator=(const BesideCapture&) = delete;
  ~BesideCapture() { handled(api().hipThreadExchangeStreamCaptureMode(&other_)); }

 private:
  CaptureMode other_ = CaptureMode::relaxed;
};

class HipEvent final : public gpu::Event {
 public:
  HipEvent(HipDriver& driver, unsigned flags) : driver_(driver) {
    const gpu::OnDevice scope(driver_);
    check(api().hipEventCreateWithFlags(&handle, flags), "creating an event");
  }
  HipEvent(const HipEvent&) = delete;
  HipEvent& operator=(const HipEvent&) = delete;
  ~HipEvent() override { handled(api().hipEventDestroy(handle)); }

  void record(Stream stream) override {
    const gpu::OnDevice scope(driver_);
    check(api().hipEventRecord(handle, as_hip(stream)), "recording an event");
  }

  bool is_passed() override {
    const gpu::OnDevice scope(driver_);
    const BesideCapture relaxed;
    const Status status = handled(api().hipEventQuery(handle));
    if (status != Status::not_ready) check(status, "work on the GPU");
    return status == Status::success;
  }

  void wait() override {
    const gpu::OnDevice scope(driver_);
    const BesideCapture relaxed;
    check(api().hipEventSynchronize(handle), "work on the GPU");
  }

  void precede(Stream stream) override {
    const gpu::OnDevice scope(driver_);
    check(api().hipStreamWaitEvent(as_hip(stream), handle, 0), "ordering two streams");
  }

  ihipEvent_t* handle = nullptr;

 private:
  HipDriver& driver_;
};

struct CaptureInfo {
  CaptureStatus status = CaptureStatus::none;
  unsigned long long number = 0;
  ihipGraph* graph = nullptr;
};

CaptureInfo capture_of(Stream stream) {
  CaptureInfo info;
  check(api().hipStreamGetCaptureInfo_v2(as_hip(stream), &info.status, &info.number, &info.graph, nullptr,
                                         nullptr),
        "looking up a stream");
  if (info.status == CaptureStatus::invalidated)
    fail<DeviceError>("the stream is being captured, and an earlier error has spoiled that capture");
  return info;
}

/// Odd, unlike any handle, and never another thread's.
std::uint64_t number_of_thread() {
  static std::atomic<std::uint64_t> threads = 0;
  thread_local const std::uint64_t number = 2 * ++threads + 1;
  return number;
}

/// The first release that documents that a graph's instances keep its user objects alive.
constexpr int first_version_to_capture = 603;

}  // namespace

KernelNode describe_start(const gpu::KernelStart& kernel, void*& parameter) {
  // The chip counts a grid in threads, with 32 bits.
  if (const std::int64_t threads = std::int64_t{kernel.grid[0]} * kernel.threads; threads >> 32 != 0)
    fail<UnsupportedError>("a kernel needs {} threads, but a launch on an AMD GPU has fewer than 2^32",
                           threads);
  parameter = const_cast<gpu::KernelStart::Line*>(kernel.arguments.data());
  return {.blockDim = {static_cast<unsigned>(kernel.threads), 1, 1},
          .func = static_cast<const HipFunction*>(kernel.function)->handle,
          .gridDim = {kernel.grid[0], kernel.grid[1], kernel.grid[2]},
          .kernelParams = &parameter,
          .sharedMemBytes = static_cast<unsigned>(kernel.shared_bytes)};
}

Memory memory_at(const void* address, int ordinal) {
  PointerAttributes attributes = {};
  // Some versions refuse an address that they do not know, and others call it unregistered.
  const Status status = handled(api().hipPointerGetAttributes(&attributes, address));
  if (status == Status::invalid_value) return Memory::host;
  check(status, "looking up an address");
  if (attributes.type == MemoryType::unregistered) return Memory::host;
  if (attributes.type == MemoryType::host) return Memory::pinned;
  if (attributes.device != ordinal)
    fail<InputError>("the address is on GPU {}, but GPU {} is in use", attributes.device, ordinal);
  return Memory::device;
}

int current_device() {
  int current = 0;
  check(api().hipGetDevice(&current), "asking for the thread's GPU");
  return current;
}

std::int64_t free_memory() {
  std::size_t free = 0;
  std::size_t total = 0;
  check(api().hipMemGetInfo(&free, &total), "asking for the free memory");
  return static_cast<std::int64_t>(free);
}

int count_devices() {
  int count = 0;
  check(api().hipGetDeviceCount(&count), "counting the GPUs");
  return count;
}

HipDriver::HipDriver(int ordinal, MatrixInstructions instructions) : api_(api()), ordinal_(ordinal) {
  if (const int count = count_devices(); ordinal < 0 || ordinal >= count)
    fail<DeviceError>("there is no GPU number {}: the machine has {}", ordinal, count);
  DeviceProperties properties = {};
  check(api_.hipGetDevicePropertiesR0600(&properties, ordinal), "reading the GPU's properties");
  const std::string architecture = properties.gcnArchName;
  const KnownChip* known = find_chip(architecture);
  if (known == nullptr) {
    fail<DeviceError>("GPU {} is a {}, but Ingot runs on {}", ordinal, architecture,
                      join(known_architectures()));
  }
  if (api_.version < known->first_rocm) {
    fail<DeviceError>("GPU {} is a {}, which needs ROCm {} or later, but ROCm {} is in use", ordinal,
                      known->architecture, version_text(known->first_rocm), version_text(api_.version));
  }
  name_ = text("{} ({})", static_cast<const char*>(properties.name), known->architecture);
  cache_bytes_ = std::int64_t{known->cache_megabytes} << 20;

  gpu::Chip chip = known->chip();
  chip.flops_per_second *= static_cast<double>(properties.multiProcessorCount) / chip.sms;
  chip.sms = properties.multiProcessorCount;
  chip.shared_bytes_per_block =
      std::min(chip.shared_bytes_per_block, static_cast<int>(properties.sharedMemPerBlock));
  if (instructions != MatrixInstructions::all) chip.direct_loads = chip.converts_codes = false;
  if (instructions == MatrixInstructions::none) {
    chip.tensor_cores = gpu::TensorCores::none;
    chip.fp8_tensor_cores = false;
  }
  toolchain_ = std::make_shared<HipToolchain>(*known, std::move(chip));
  if (known->first_hipblaslt > 0 && api_.version >= known->first_hipblaslt)
    vendor_ = hipblaslt_provider(ordinal);
}

bool HipDriver::enter() noexcept {
  int current = -1;
  handled(api_.hipGetDevice(&current));
  if (current == ordinal_ || handled(api_.hipSetDevice(ordinal_)) != Status::success) return false;
  displaced_devices.push_back(current);
  return true;
}

void HipDriver::leave() noexcept {
  handled(api_.hipSetDevice(displaced_devices.back()));
  displaced_devices.pop_back();
}

void* HipDriver::allocate(std::int64_t bytes, Memory memory) {
  const gpu::OnDevice scope(*this);
  const BesideCapture relaxed;
  void* data = nullptr;
  const Status status = memory == Memory::device
                            ? api_.hipMalloc(&data, bytes)
                            : api_.hipHostMalloc(&data, bytes, host_portable | host_mapped | host_coherent);
  if (handled(status) == Status::out_of_memory) return nullptr;
  check(status, "allocating memory");
  return data;
}

void HipDriver::release(void* data, Memory memory) noexcept {
  const gpu::OnDevice scope(*this);
  const std::lock_guard lock(capture_mutex_);
  drain();
  handled(memory == Memory::device ? api_.hipFree(data) : api_.hipHostFree(data));
}

bool HipDriver::is_pinned(const void* address) {
  const gpu::OnDevice scope(*this);
  return memory_at(address, ordinal_) != Memory::host;
}

void HipDriver::copy(const void* from, void* to, std::int64_t bytes, gpu::CopyDirection direction,
                     Stream stream) {
  const gpu::OnDevice scope(*this);
  const CopyKind kind = direction == gpu::CopyDirection::to_device ? CopyKind::to_device
                        : direction == gpu::CopyDirection::to_host ? CopyKind::to_host
                                                                   : CopyKind::on_device;
  check(api_.hipMemcpyAsync(to, from, bytes, kind, as_hip(stream)), "copying memory");
}

void HipDriver::fill(void* data, std::uint8_t value, std::int64_t bytes, Stream stream) {
  const gpu::OnDevice scope(*this);
  check(api_.hipMemsetAsync(data, value, bytes, as_hip(stream)), "filling memory");
}

Stream HipDriver::create_stream_with(unsigned flags) {
  const gpu::OnDevice scope(*this);
  ihipStream_t* stream = nullptr;
  check(api_.hipStreamCreateWithFlags(&stream, flags), "creating a stream");
  return reinterpret_cast<Stream>(stream);
}

void HipDriver::destroy_stream(Stream stream) noexcept {
  const gpu::OnDevice scope(*this);
  handled(api_.hipStreamDestroy(as_hip(stream)));
}

void HipDriver::synchronize(Stream stream) {
  const gpu::OnDevice scope(*this);
  const BesideCapture relaxed;
  check(api_.hipStreamSynchronize(as_hip(stream)), "work on the GPU");
}

bool HipDriver::drain() noexcept {
  const gpu::OnDevice scope(*this);
  const std::lock_guard lock(capture_mutex_);
  return handled(api_.hipDeviceSynchronize()) == Status::success;
}

gpu::StreamIdentity HipDriver::identify(Stream stream) {
  if (as_hip(stream) == nullptr) return {};
  const gpu::OnDevice scope(*this);
  // Destroying a stream waits for its work, so a new one with the same handle can pass for it.
  const std::uint64_t number = stream == stream_per_thread ? number_of_thread() : stream;
  const CaptureInfo capture = capture_of(stream);
  if (capture.status == CaptureStatus::none) return {number};
  if (api_.version < first_version_to_capture) {
    fail<DeviceError>("capturing a request needs ROCm {} or later, but ROCm {} is in use",
                      version_text(first_version_to_capture), version_text(api_.version));
  }
  return {number, capture.number + 1};
}

std::unique_ptr<gpu::Event> HipDriver::create_event() {
  return std::make_unique<HipEvent>(*this, event_without_timing);
}

void HipDriver::call_on_host(Stream stream, void (*function)(void*), void* argument) {
  const gpu::OnDevice scope(*this);
  check(api_.hipLaunchHostFunc(as_hip(stream), function, argument), "queueing a call on the host");
}

void HipDriver::give_to_graph(Stream stream, std::shared_ptr<void> token) {
  const gpu::OnDevice scope(*this);
  ihipGraph* graph = capture_of(stream).graph;
  auto held = std::make_unique<std::shared_ptr<void>>(std::move(token));
  const auto drop = [](void* its) { delete static_cast<std::shared_ptr<void>*>(its); };
  hipUserObject* object = nullptr;
  check(api_.hipUserObjectCreate(&object, held.get(), drop, 1, user_object_no_destructor_sync),
        "giving memory to a captured graph");
  static_cast<void>(held.release());
  const Status status = api_.hipGraphRetainUserObject(graph, object, 1, 0);
  handled(api_.hipUserObjectRelease(object, 1));
  check(status, "giving memory to a captured graph");
}

void HipDriver::beside_capture(const std::function<void()>& work) {
  const BesideCapture relaxed;
  work();
}

double HipDriver::time(Stream stream, const std::function<void()>& queue) {
  const gpu::OnDevice scope(*this);
  HipEvent start(*this, event_default);
  HipEvent end(*this, event_default);
  start.record(stream);
  queue();
  end.record(stream);
  end.wait();
  float milliseconds = 0;
  check(api_.hipEventElapsedTime(&milliseconds, start.handle, end.handle), "reading an event");
  return milliseconds * 1e3;
}

std::unique_ptr<gpu::Function> HipDriver::load(const std::string& code, const std::string& symbol) {
  const gpu::OnDevice scope(*this);
  auto function = std::make_unique<HipFunction>(*this, code);
  check(api_.hipModuleGetFunction(&function->handle, function->module, symbol.c_str()), "finding a kernel");
  return function;
}

void HipDriver::launch(const gpu::KernelStart& kernel, Stream stream, bool /*dependent*/) {
  const gpu::OnDevice scope(*this);
  void* parameter = nullptr;
  const KernelNode start = describe_start(kernel, parameter);
  check(api_.hipModuleLaunchKernel(static_cast<ihipModuleSymbol_t*>(start.func), start.gridDim.x,
                                   start.gridDim.y, start.gridDim.z, start.blockDim.x, 1, 1,
                                   start.sharedMemBytes, as_hip(stream), start.kernelParams, nullptr),
        "launching a kernel");
}

std::unique_ptr<gpu::GraphCapture> HipDriver::begin_graph_capture() { return make_graph_capture(*this); }

}  // namespace ingot::hip
