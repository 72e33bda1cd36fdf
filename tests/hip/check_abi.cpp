// Compiles only if src/targets/hip/abi.h agrees with those of AMD's headers that are on the include path.
#include <cstddef>
#include <type_traits>

#include "targets/hip/abi.h"

namespace hip = ingot::hip;
using namespace ingot::hip;

/// AMD's name for one of Ingot's types. Compilers ignore a `const` behind a pointer when they pass it, and
/// hiprtc's headers have changed their minds about one.
template <class T>
struct Theirs {
  using Type = T;
};
template <class T>
struct Theirs<T*> {
  using Type = typename Theirs<std::remove_const_t<T>>::Type*;
};
template <class Result, class... Parameters>
struct Theirs<Result(Parameters...)> {
  using Type = typename Theirs<Result>::Type(typename Theirs<Parameters>::Type...);
};

#define SAME_TYPE(ours, theirs) \
  template <>                   \
  struct Theirs<hip::ours> {    \
    using Type = theirs;        \
  };                            \
  static_assert(sizeof(hip::ours) == sizeof(theirs) && alignof(hip::ours) == alignof(theirs));
#define SAME_VALUE(ours, theirs) \
  static_assert(static_cast<unsigned>(hip::ours) == static_cast<unsigned>(theirs));
#define SAME_FIELD(ours, field)                                                          \
  static_assert(offsetof(hip::ours, field) == offsetof(Theirs<hip::ours>::Type, field)); \
  static_assert(                                                                         \
      std::is_same_v<Theirs<decltype(hip::ours::field)>::Type, decltype(Theirs<hip::ours>::Type::field)>);

/// Of an overloaded name, this takes the one function that is no template.
template <class Result, class... Parameters>
auto signature_of(Result (*)(Parameters...)) -> typename Theirs<Result(Parameters...)>::Type*;

#if __has_include(<hip/hip_runtime_api.h>)
#include <hip/hip_runtime_api.h>

SAME_TYPE(Status, hipError_t)
SAME_TYPE(CopyKind, hipMemcpyKind)
SAME_TYPE(MemoryType, hipMemoryType)
SAME_TYPE(CaptureStatus, hipStreamCaptureStatus)
SAME_TYPE(CaptureMode, hipStreamCaptureMode)
SAME_TYPE(DeviceProperties, hipDeviceProp_tR0600)
SAME_TYPE(PointerAttributes, hipPointerAttribute_t)
SAME_TYPE(Dim3, dim3)
SAME_TYPE(KernelNode, hipKernelNodeParams)

SAME_VALUE(Status::success, hipSuccess)
SAME_VALUE(Status::invalid_value, hipErrorInvalidValue)
SAME_VALUE(Status::out_of_memory, hipErrorOutOfMemory)
SAME_VALUE(Status::not_ready, hipErrorNotReady)
SAME_VALUE(CaptureStatus::none, hipStreamCaptureStatusNone)
SAME_VALUE(CaptureStatus::active, hipStreamCaptureStatusActive)
SAME_VALUE(CaptureStatus::invalidated, hipStreamCaptureStatusInvalidated)
SAME_VALUE(CaptureMode::global, hipStreamCaptureModeGlobal)
SAME_VALUE(CaptureMode::relaxed, hipStreamCaptureModeRelaxed)
SAME_VALUE(user_object_no_destructor_sync, hipUserObjectNoDestructorSync)
SAME_VALUE(CopyKind::to_device, hipMemcpyHostToDevice)
SAME_VALUE(CopyKind::to_host, hipMemcpyDeviceToHost)
SAME_VALUE(CopyKind::on_device, hipMemcpyDeviceToDevice)
SAME_VALUE(MemoryType::unregistered, hipMemoryTypeUnregistered)
SAME_VALUE(MemoryType::host, hipMemoryTypeHost)
SAME_VALUE(stream_default, hipStreamDefault)
SAME_VALUE(stream_non_blocking, hipStreamNonBlocking)
SAME_VALUE(event_default, hipEventDefault)
SAME_VALUE(event_without_timing, hipEventDisableTiming)
SAME_VALUE(host_portable, hipHostMallocPortable)
SAME_VALUE(host_mapped, hipHostMallocMapped)
SAME_VALUE(host_coherent, hipHostMallocCoherent)
static_assert(HIP_VERSION / 100'000 == HIP_VERSION_MAJOR * 100 + HIP_VERSION_MINOR);

SAME_FIELD(DeviceProperties, name)
SAME_FIELD(DeviceProperties, sharedMemPerBlock)
SAME_FIELD(DeviceProperties, multiProcessorCount)
SAME_FIELD(DeviceProperties, gcnArchName)
SAME_FIELD(PointerAttributes, type)
SAME_FIELD(PointerAttributes, device)
SAME_FIELD(Dim3, x)
SAME_FIELD(Dim3, y)
SAME_FIELD(Dim3, z)
SAME_FIELD(KernelNode, blockDim)
SAME_FIELD(KernelNode, extra)
SAME_FIELD(KernelNode, func)
SAME_FIELD(KernelNode, gridDim)
SAME_FIELD(KernelNode, kernelParams)
SAME_FIELD(KernelNode, sharedMemBytes)
#endif

#if __has_include(<hip/hiprtc.h>)
#include <hip/hiprtc.h>

SAME_TYPE(CompileStatus, hiprtcResult)
SAME_VALUE(CompileStatus::success, HIPRTC_SUCCESS)
#endif

#define SAME_FUNCTION(name, Result, parameters) \
  static_assert(std::is_same_v<Theirs<Result parameters>::Type*, decltype(signature_of(name))>, #name);
#if __has_include(<hip/hip_runtime_api.h>)
INGOT_HIP_FUNCTIONS(SAME_FUNCTION)
#endif
#if __has_include(<hip/hiprtc.h>)
INGOT_HIPRTC_FUNCTIONS(SAME_FUNCTION)
#endif
