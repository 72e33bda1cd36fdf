// The part of HIP's interface that Ingot uses, which is the same in ROCm 6 and 7. It is declared here so that
// building needs no ROCm; tests/hip/check_abi.cpp compares it with AMD's headers.
#pragma once

#include <cstddef>
#include <cstdint>

struct ihipStream_t;
struct ihipEvent_t;
struct ihipModule_t;
struct ihipModuleSymbol_t;
struct ihipGraph;
struct hipGraphNode;
struct hipGraphExec;
struct hipUserObject;

namespace ingot::hip {

enum class Status : unsigned { success = 0, invalid_value = 1, out_of_memory = 2, not_ready = 600 };
enum class CopyKind : unsigned { to_device = 1, to_host = 2, on_device = 3 };
enum class MemoryType : unsigned { unregistered = 0, host = 1 };
enum class CaptureStatus : unsigned { none = 0, active = 1, invalidated = 2 };
enum class CaptureMode : unsigned { global = 0, relaxed = 2 };

/// Handles that no stream was created with.
constexpr std::uintptr_t stream_legacy = 1;
constexpr std::uintptr_t stream_per_thread = 2;

constexpr unsigned stream_default = 0;
constexpr unsigned stream_non_blocking = 1;
constexpr unsigned event_default = 0;
constexpr unsigned event_without_timing = 2;
constexpr unsigned user_object_no_destructor_sync = 1;
constexpr unsigned host_portable = 1;
constexpr unsigned host_mapped = 2;
constexpr unsigned host_coherent = 0x40000000;

struct alignas(8) DeviceProperties {
  char name[256];
  char unused_1[40];
  std::size_t sharedMemPerBlock;
  char unused_2[84];
  int multiProcessorCount;
  char unused_3[768];
  char gcnArchName[256];
  char unused_4[56];
};

struct PointerAttributes {
  MemoryType type;
  int device;
  void* unused[3];
};

struct Dim3 {
  unsigned x, y, z;
};

struct KernelNode {
  Dim3 blockDim;
  void** extra;
  void* func;
  Dim3 gridDim;
  void** kernelParams;
  unsigned sharedMemBytes;
};

/// X(name, result, parameters) for each function of libamdhip64.
#define INGOT_HIP_FUNCTIONS(X)                                                                              \
  X(hipRuntimeGetVersion, Status, (int*))                                                                   \
  X(hipInit, Status, (unsigned))                                                                            \
  X(hipGetErrorName, const char*, (Status))                                                                 \
  X(hipGetErrorString, const char*, (Status))                                                               \
  X(hipGetLastError, Status, ())                                                                            \
  X(hipGetDeviceCount, Status, (int*))                                                                      \
  X(hipGetDevicePropertiesR0600, Status, (DeviceProperties*, int))                                          \
  X(hipGetDevice, Status, (int*))                                                                           \
  X(hipSetDevice, Status, (int))                                                                            \
  X(hipDeviceSynchronize, Status, ())                                                                       \
  X(hipMalloc, Status, (void**, std::size_t))                                                               \
  X(hipFree, Status, (void*))                                                                               \
  X(hipMemGetInfo, Status, (std::size_t*, std::size_t*))                                                    \
  X(hipHostMalloc, Status, (void**, std::size_t, unsigned))                                                 \
  X(hipHostFree, Status, (void*))                                                                           \
  X(hipMemcpyAsync, Status, (void*, const void*, std::size_t, CopyKind, ihipStream_t*))                     \
  X(hipMemsetAsync, Status, (void*, int, std::size_t, ihipStream_t*))                                       \
  X(hipPointerGetAttributes, Status, (PointerAttributes*, const void*))                                     \
  X(hipStreamCreateWithFlags, Status, (ihipStream_t**, unsigned))                                           \
  X(hipStreamDestroy, Status, (ihipStream_t*))                                                              \
  X(hipStreamSynchronize, Status, (ihipStream_t*))                                                          \
  X(hipStreamWaitEvent, Status, (ihipStream_t*, ihipEvent_t*, unsigned))                                    \
  X(hipLaunchHostFunc, Status, (ihipStream_t*, void (*)(void*), void*))                                     \
  X(hipStreamGetCaptureInfo_v2, Status,                                                                     \
    (ihipStream_t*, CaptureStatus*, unsigned long long*, ihipGraph**, hipGraphNode* const**, std::size_t*)) \
  X(hipStreamBeginCapture, Status, (ihipStream_t*, CaptureMode))                                            \
  X(hipStreamEndCapture, Status, (ihipStream_t*, ihipGraph**))                                              \
  X(hipThreadExchangeStreamCaptureMode, Status, (CaptureMode*))                                             \
  X(hipUserObjectCreate, Status, (hipUserObject**, void*, void (*)(void*), unsigned, unsigned))             \
  X(hipUserObjectRelease, Status, (hipUserObject*, unsigned))                                               \
  X(hipGraphRetainUserObject, Status, (ihipGraph*, hipUserObject*, unsigned, unsigned))                     \
  X(hipEventCreateWithFlags, Status, (ihipEvent_t**, unsigned))                                             \
  X(hipEventDestroy, Status, (ihipEvent_t*))                                                                \
  X(hipEventRecord, Status, (ihipEvent_t*, ihipStream_t*))                                                  \
  X(hipEventQuery, Status, (ihipEvent_t*))                                                                  \
  X(hipEventSynchronize, Status, (ihipEvent_t*))                                                            \
  X(hipEventElapsedTime, Status, (float*, ihipEvent_t*, ihipEvent_t*))                                      \
  X(hipModuleLoadData, Status, (ihipModule_t**, const void*))                                               \
  X(hipModuleUnload, Status, (ihipModule_t*))                                                               \
  X(hipModuleGetFunction, Status, (ihipModuleSymbol_t**, ihipModule_t*, const char*))                       \
  X(hipModuleLaunchKernel, Status,                                                                          \
    (ihipModuleSymbol_t*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,             \
     ihipStream_t*, void**, void**))                                                                        \
  X(hipGraphCreate, Status, (ihipGraph**, unsigned))                                                        \
  X(hipGraphDestroy, Status, (ihipGraph*))                                                                  \
  X(hipGraphAddKernelNode, Status,                                                                          \
    (hipGraphNode**, ihipGraph*, hipGraphNode* const*, std::size_t, const KernelNode*))                     \
  X(hipGraphAddChildGraphNode, Status,                                                                      \
    (hipGraphNode**, ihipGraph*, hipGraphNode* const*, std::size_t, ihipGraph*))                            \
  X(hipGraphKernelNodeSetParams, Status, (hipGraphNode*, const KernelNode*))                                \
  X(hipGraphInstantiate, Status, (hipGraphExec**, ihipGraph*, hipGraphNode**, char*, std::size_t))          \
  X(hipGraphExecDestroy, Status, (hipGraphExec*))                                                           \
  X(hipGraphExecKernelNodeSetParams, Status, (hipGraphExec*, hipGraphNode*, const KernelNode*))             \
  X(hipGraphLaunch, Status, (hipGraphExec*, ihipStream_t*))

}  // namespace ingot::hip
