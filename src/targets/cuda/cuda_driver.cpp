#include "targets/cuda/cuda_driver.h"

#include <nvtx3/nvToolsExt.h>

#include "base/check.h"
#include "base/log.h"
#include "targets/cuda/addresses.h"
#include "targets/cuda/chips.h"
#include "targets/cuda/nvrtc_toolchain.h"
#include "targets/cuda/vendor/vendor.h"

namespace ingot::cuda {
namespace {

CUdeviceptr as_device_pointer(const void* data) { return reinterpret_cast<CUdeviceptr>(data); }

CUdevice device_at(int ordinal) {
  if (const int count = count_devices(); ordinal < 0 || ordinal >= count)
    fail<DeviceError>("there is no GPU number {}: the machine has {}", ordinal, count);
  CUdevice device = 0;
  check(api().cuDeviceGet(&device, ordinal), "opening the GPU");
  return device;
}

int attribute_of(CUdevice device, CUdevice_attribute which) {
  int value = 0;
  check(api().cuDeviceGetAttribute(&value, which, device), "reading the GPU's properties");
  return value;
}

class CudaFunction final : public gpu::Function {
 public:
  CudaFunction(CudaDriver& driver, const std::string& code) : driver_(driver) {
    check(api().cuModuleLoadData(&module, code.data()), "loading a kernel");
  }
  CudaFunction(const CudaFunction&) = delete;
  CudaFunction& operator=(const CudaFunction&) = delete;
  ~CudaFunction() override {
    const gpu::OnDevice scope(driver_);
    const std::lock_guard lock(driver_.capture_mutex());
    api().cuModuleUnload(module);
  }

  CUmodule module = nullptr;
  CUfunction handle = nullptr;

 private:
  CudaDriver& driver_;
};

/// While it lives, a capture elsewhere in the process neither forbids this thread's allocations and waits nor
/// is spoiled by them.
class BesideCapture {
 public:
  BesideCapture() { api().cuThreadExchangeStreamCaptureMode(&other_); }
  BesideCapture(const BesideCapture&) = delete;
  BesideCapture& operator=(const BesideCapture&) = delete;
  ~BesideCapture() { api().cuThreadExchangeStreamCaptureMode(&other_); }

 private:
  CUstreamCaptureMode other_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

class CudaEvent final : public gpu::Event {
 public:
  CudaEvent(CudaDriver& driver, unsigned flags) : driver_(driver) {
    const gpu::OnDevice scope(driver_);
    check(api().cuEventCreate(&handle, flags), "creating an event");
  }
  CudaEvent(const CudaEvent&) = delete;
  CudaEvent& operator=(const CudaEvent&) = delete;
  ~CudaEvent() override { api().cuEventDestroy(handle); }

  void record(Stream stream) override {
    const gpu::OnDevice scope(driver_);
    check(api().cuEventRecord(handle, as_cuda(stream)), "recording an event");
  }

  bool is_passed() override {
    const gpu::OnDevice scope(driver_);
    const BesideCapture relaxed;
    const CUresult result = api().cuEventQuery(handle);
    if (result != CUDA_ERROR_NOT_READY) check(result, "work on the GPU");
    return result == CUDA_SUCCESS;
  }

  void wait() override {
    const gpu::OnDevice scope(driver_);
    const BesideCapture relaxed;
    check(api().cuEventSynchronize(handle), "work on the GPU");
  }

  void precede(Stream stream) override {
    const gpu::OnDevice scope(driver_);
    check(api().cuStreamWaitEvent(as_cuda(stream), handle, CU_EVENT_WAIT_DEFAULT), "ordering two streams");
  }

  CUevent handle = nullptr;

 private:
  CudaDriver& driver_;
};

struct CaptureInfo {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  cuuint64_t number = 0;
  CUgraph graph = nullptr;
};

CaptureInfo capture_of(Stream stream) {
  CaptureInfo info;
  check(api().cuStreamGetCaptureInfo(as_cuda(stream), &info.status, &info.number, &info.graph, nullptr,
                                     nullptr, nullptr),
        "looking up a stream");
  if (info.status == CU_STREAM_CAPTURE_STATUS_INVALIDATED)
    fail<DeviceError>("the stream is being captured, and an earlier error has spoiled that capture");
  return info;
}

}  // namespace

CUfunction handle_of(const gpu::Function& function) {
  return static_cast<const CudaFunction&>(function).handle;
}

int count_devices() {
  int count = 0;
  check(api().cuDeviceGetCount(&count), "counting the GPUs");
  return count;
}

gpu::Chip chip_of_device(int ordinal) {
  const CUdevice device = device_at(ordinal);
  const auto attribute = [&](CUdevice_attribute which) { return attribute_of(device, which); };
  gpu::Chip chip = chip_of_capability(attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) * 10 +
                                      attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR));
  const int sms = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  chip.flops_per_second *= static_cast<double>(sms) / chip.sms;
  chip.sms = sms;
  chip.shared_bytes_per_block = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
  chip.shared_bytes_per_sm = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR);
  // The clock is in kilohertz, and memory moves data on both of its edges.
  const double bandwidth = 2e3 * attribute(CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE) *
                           attribute(CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH) / 8;
  if (bandwidth > 0) chip.bytes_per_second = bandwidth;
  return chip;
}

CudaDriver::CudaDriver(int ordinal) : api_(api()), ordinal_(ordinal), chip_(chip_of_device(ordinal)) {
  const CUdevice device = device_at(ordinal);
  std::array<char, 256> name = {};
  check(api_.cuDeviceGetName(name.data(), name.size(), device), "reading the GPU's name");
  name_ = name.data();
  cache_bytes_ = attribute_of(device, CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE);
  check(api_.cuDevicePrimaryCtxRetain(&context_, device), "starting the GPU");
}

std::shared_ptr<const gpu::Toolchain> CudaDriver::toolchain() { return make_nvrtc_toolchain(chip_); }

std::shared_ptr<const gpu::KernelProvider> CudaDriver::vendor_provider() const {
  return cuda::vendor_provider(ordinal_);
}

bool CudaDriver::enter() noexcept {
  CUcontext current = nullptr;
  api_.cuCtxGetCurrent(&current);
  if (current == context_) return false;
  // To other libraries a thread without a context is on device 0 already, so that one can stay current.
  if (current == nullptr && ordinal_ == 0) {
    api_.cuCtxSetCurrent(context_);
    return false;
  }
  return api_.cuCtxPushCurrent(context_) == CUDA_SUCCESS;
}

void CudaDriver::leave() noexcept { api_.cuCtxPopCurrent(nullptr); }

void* CudaDriver::allocate(std::int64_t bytes, Memory memory) {
  const gpu::OnDevice scope(*this);
  const BesideCapture relaxed;
  CUdeviceptr on_device = 0;
  void* pinned = nullptr;
  const CUresult result =
      memory == Memory::device
          ? api_.cuMemAlloc(&on_device, bytes)
          : api_.cuMemHostAlloc(&pinned, bytes, CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP);
  if (result == CUDA_ERROR_OUT_OF_MEMORY) return nullptr;
  check(result, "allocating memory");
  return memory == Memory::device ? reinterpret_cast<void*>(on_device) : pinned;
}

void CudaDriver::release(void* data, Memory memory) noexcept {
  const gpu::OnDevice scope(*this);
  const std::lock_guard lock(capture_mutex_);
  drain();
  if (memory == Memory::device) {
    api_.cuMemFree(as_device_pointer(data));
  } else {
    api_.cuMemFreeHost(data);
  }
}

bool CudaDriver::is_pinned(const void* address) {
  const gpu::OnDevice scope(*this);
  return memory_at(address, ordinal_) != Memory::host;
}

void CudaDriver::copy(const void* from, void* to, std::int64_t bytes, gpu::CopyDirection direction,
                      Stream stream) {
  const gpu::OnDevice scope(*this);
  switch (direction) {
    case gpu::CopyDirection::to_device:
      return check(api_.cuMemcpyHtoDAsync(as_device_pointer(to), from, bytes, as_cuda(stream)),
                   "copying to the GPU");
    case gpu::CopyDirection::to_host:
      return check(api_.cuMemcpyDtoHAsync(to, as_device_pointer(from), bytes, as_cuda(stream)),
                   "copying from the GPU");
    case gpu::CopyDirection::on_device:
      return check(
          api_.cuMemcpyDtoDAsync(as_device_pointer(to), as_device_pointer(from), bytes, as_cuda(stream)),
          "copying on the GPU");
  }
}

void CudaDriver::fill(void* data, std::uint8_t value, std::int64_t bytes, Stream stream) {
  const gpu::OnDevice scope(*this);
  check(api_.cuMemsetD8Async(as_device_pointer(data), value, bytes, as_cuda(stream)), "filling memory");
}

Stream CudaDriver::create_stream() { return create_stream_with(CU_STREAM_NON_BLOCKING); }
Stream CudaDriver::create_ordered_stream() { return create_stream_with(CU_STREAM_DEFAULT); }

Stream CudaDriver::create_stream_with(unsigned flags) {
  const gpu::OnDevice scope(*this);
  CUstream stream = nullptr;
  check(api_.cuStreamCreate(&stream, flags), "creating a stream");
  return reinterpret_cast<Stream>(stream);
}

void CudaDriver::destroy_stream(Stream stream) noexcept {
  const gpu::OnDevice scope(*this);
  api_.cuStreamDestroy(as_cuda(stream));
}

void CudaDriver::synchronize(Stream stream) {
  const gpu::OnDevice scope(*this);
  const BesideCapture relaxed;
  check(api_.cuStreamSynchronize(as_cuda(stream)), "work on the GPU");
}

bool CudaDriver::drain() noexcept {
  const gpu::OnDevice scope(*this);
  const std::lock_guard lock(capture_mutex_);
  return api_.cuCtxSynchronize() == CUDA_SUCCESS;
}

gpu::StreamIdentity CudaDriver::identify(Stream stream) {
  if (stream == 0 || as_cuda(stream) == CU_STREAM_LEGACY) return {};
  const gpu::OnDevice scope(*this);
  // A captured stream may not be asked for its number, but its handle lasts as long as the capture.
  if (const CaptureInfo capture = capture_of(stream); capture.status == CU_STREAM_CAPTURE_STATUS_ACTIVE)
    return {stream, capture.number + 1};
  unsigned long long number = 0;
  check(api_.cuStreamGetId(as_cuda(stream), &number), "looking up a stream");
  return {number + 1};
}

std::unique_ptr<gpu::Event> CudaDriver::create_event() {
  return std::make_unique<CudaEvent>(*this, CU_EVENT_DISABLE_TIMING);
}

void CudaDriver::call_on_host(Stream stream, void (*function)(void*), void* argument) {
  const gpu::OnDevice scope(*this);
  check(api_.cuLaunchHostFunc(as_cuda(stream), function, argument), "queueing a call on the host");
}

void CudaDriver::give_to_graph(Stream stream, std::shared_ptr<void> token) {
  const gpu::OnDevice scope(*this);
  CUgraph graph = capture_of(stream).graph;
  auto held = std::make_unique<std::shared_ptr<void>>(std::move(token));
  const auto drop = [](void* its) { delete static_cast<std::shared_ptr<void>*>(its); };
  CUuserObject object = nullptr;
  check(api_.cuUserObjectCreate(&object, held.get(), drop, 1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC),
        "giving memory to a captured graph");
  static_cast<void>(held.release());
  const CUresult result = api_.cuGraphRetainUserObject(graph, object, 1, 0);
  api_.cuUserObjectRelease(object, 1);
  check(result, "giving memory to a captured graph");
}

void CudaDriver::beside_capture(const std::function<void()>& work) {
  const BesideCapture relaxed;
  work();
}

double CudaDriver::time(Stream stream, const std::function<void()>& queue) {
  const gpu::OnDevice scope(*this);
  CudaEvent start(*this, CU_EVENT_DEFAULT);
  CudaEvent end(*this, CU_EVENT_DEFAULT);
  start.record(stream);
  queue();
  end.record(stream);
  end.wait();
  float milliseconds = 0;
  check(api_.cuEventElapsedTime(&milliseconds, start.handle, end.handle), "reading an event");
  return milliseconds * 1e3;
}

std::unique_ptr<gpu::Function> CudaDriver::load(const std::string& code, const std::string& symbol) {
  const gpu::OnDevice scope(*this);
  auto function = std::make_unique<CudaFunction>(*this, code);
  check(api_.cuModuleGetFunction(&function->handle, function->module, symbol.c_str()), "finding a kernel");
  const auto attribute = [&](CUfunction_attribute which) {
    int value = 0;
    check(api_.cuFuncGetAttribute(&value, which, function->handle), "reading a kernel's properties");
    return value;
  };
  check(
      api_.cuFuncSetAttribute(function->handle, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                              chip_.shared_bytes_per_block - attribute(CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES)),
      "giving a kernel its shared memory");
  // The chips with PDL are those with clusters. Only a provider that knows its chip asks for more than 8
  // blocks.
  if (chip_.pdl) {
    check(api_.cuFuncSetAttribute(function->handle, CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1),
          "allowing a kernel large clusters");
  }
  if (const int spilled = attribute(CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES); spilled > 0) {
    log_at(LogLevel::debug, "{} keeps {} bytes a thread outside its registers", symbol, spilled);
  }
  return function;
}

void CudaDriver::launch(const gpu::KernelStart& kernel, Stream stream, bool dependent) {
  const gpu::OnDevice scope(*this);
  std::array<CUlaunchAttribute, 2> attributes = {};
  unsigned count = 0;
  if (kernel.is_cooperative) {
    attributes[count].id = CU_LAUNCH_ATTRIBUTE_COOPERATIVE;
    attributes[count++].value.cooperative = 1;
  } else if (dependent) {
    attributes[count].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    attributes[count++].value.programmaticStreamSerializationAllowed = 1;
  }
  if (kernel.cluster > 1) {
    attributes[count].id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    attributes[count++].value.clusterDim = {static_cast<unsigned>(kernel.cluster), 1, 1};
  }
  const CUlaunchConfig config = {.gridDimX = kernel.grid[0],
                                 .gridDimY = kernel.grid[1],
                                 .gridDimZ = kernel.grid[2],
                                 .blockDimX = static_cast<unsigned>(kernel.threads),
                                 .blockDimY = 1,
                                 .blockDimZ = 1,
                                 .sharedMemBytes = static_cast<unsigned>(kernel.shared_bytes),
                                 .hStream = as_cuda(stream),
                                 .attrs = attributes.data(),
                                 .numAttrs = count};
  void* parameter = const_cast<gpu::KernelStart::Line*>(kernel.arguments.data());
  check(api_.cuLaunchKernelEx(&config, handle_of(*kernel.function), &parameter, nullptr),
        "launching a kernel");
}

std::unique_ptr<gpu::GraphCapture> CudaDriver::begin_graph_capture() { return make_graph_capture(*this); }

void CudaDriver::begin_range(const char* name) { nvtxRangePushA(name); }
void CudaDriver::end_range() noexcept { nvtxRangePop(); }

}  // namespace ingot::cuda
