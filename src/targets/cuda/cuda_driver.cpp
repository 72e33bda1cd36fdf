#include "targets/cuda/cuda_driver.h"

#include <nvtx3/nvToolsExt.h>

#include "base/check.h"
#include "base/log.h"
#include "targets/cuda/chips.h"
#include "targets/cuda/nvrtc_toolchain.h"
#include "targets/cuda/vendor/vendor.h"

namespace ingot::cuda {
namespace {

CUdeviceptr as_device_pointer(const void* data) { return reinterpret_cast<CUdeviceptr>(data); }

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

using Event = std::unique_ptr<CUevent_st, decltype(Api::cuEventDestroy)>;

Event make_event() {
  CUevent event = nullptr;
  check(api().cuEventCreate(&event, CU_EVENT_DEFAULT), "creating an event");
  return {event, api().cuEventDestroy};
}

}  // namespace

CUfunction handle_of(const gpu::Function& function) {
  return static_cast<const CudaFunction&>(function).handle;
}

CudaDriver::CudaDriver(int ordinal) : api_(api()), ordinal_(ordinal) {
  int count = 0;
  check(api_.cuDeviceGetCount(&count), "counting the GPUs");
  if (ordinal < 0 || ordinal >= count)
    fail<DeviceError>("there is no GPU number {}: the machine has {}", ordinal, count);
  CUdevice device = 0;
  check(api_.cuDeviceGet(&device, ordinal), "opening the GPU");
  std::array<char, 256> name = {};
  check(api_.cuDeviceGetName(name.data(), name.size(), device), "reading the GPU's name");
  name_ = name.data();

  const auto attribute = [&](CUdevice_attribute which) {
    int value = 0;
    check(api_.cuDeviceGetAttribute(&value, which, device), "reading the GPU's properties");
    return value;
  };
  chip_ = chip_of_capability(attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) * 10 +
                             attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR));
  const int processors = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  chip_.flops_per_second *= static_cast<double>(processors) / chip_.processors;
  chip_.processors = processors;
  chip_.shared_bytes_per_block = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
  chip_.shared_bytes_per_processor = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR);
  // The clock is in kilohertz, and memory moves data on both of its edges.
  const double bandwidth = 2e3 * attribute(CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE) *
                           attribute(CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH) / 8;
  if (bandwidth > 0) chip_.bytes_per_second = bandwidth;
  cache_bytes_ = attribute(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE);
  check(api_.cuDevicePrimaryCtxRetain(&context_, device), "starting the GPU");
}

std::shared_ptr<const gpu::Toolchain> CudaDriver::toolchain() { return make_nvrtc_toolchain(chip_); }

std::vector<gpu::Candidate> CudaDriver::vendor_candidates(const gpu::StepRequest& request) {
  for (const auto source : {cublas_candidates, cudnn_conv_candidates, cudnn_attention_candidates}) {
    if (std::vector<gpu::Candidate> found = source(request, ordinal_); !found.empty()) return found;
  }
  return {};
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
  check(api_.cuStreamSynchronize(as_cuda(stream)), "work on the GPU");
}

void CudaDriver::drain() noexcept {
  const gpu::OnDevice scope(*this);
  const std::lock_guard lock(capture_mutex_);
  api_.cuCtxSynchronize();
}

double CudaDriver::time(Stream stream, const std::function<void()>& queue) {
  const gpu::OnDevice scope(*this);
  const Event start = make_event();
  const Event end = make_event();
  check(api_.cuEventRecord(start.get(), as_cuda(stream)), "recording an event");
  queue();
  check(api_.cuEventRecord(end.get(), as_cuda(stream)), "recording an event");
  check(api_.cuEventSynchronize(end.get()), "work on the GPU");
  float milliseconds = 0;
  check(api_.cuEventElapsedTime(&milliseconds, start.get(), end.get()), "reading an event");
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
  if (const int spilled = attribute(CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES); spilled > 0) {
    log_at(LogLevel::debug, "{} keeps {} bytes a thread outside its registers", symbol, spilled);
  }
  return function;
}

void CudaDriver::launch(const gpu::KernelStart& kernel, Stream stream, bool dependent) {
  const gpu::OnDevice scope(*this);
  std::array<CUlaunchAttribute, 2> attributes = {};
  unsigned count = 0;
  if (dependent) {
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

std::unique_ptr<gpu::Recording> CudaDriver::begin_recording() { return make_graph_recording(*this); }

void CudaDriver::begin_range(const char* name) { nvtxRangePushA(name); }
void CudaDriver::end_range() noexcept { nvtxRangePop(); }

}  // namespace ingot::cuda
