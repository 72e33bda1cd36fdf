#pragma once

#include <cuda.h>

#include "base/shared_library.h"

/// For a struct of a library's functions that has a `SharedLibrary library` before them. The header's macros
/// expand first, so that the symbol is the version that was declared: cuMemAlloc_v2 for cuMemAlloc.
#define INGOT_IMPORT(function) INGOT_IMPORT_EXPANDED(function)
#define INGOT_IMPORT_EXPANDED(function) \
  decltype(&::function) function = reinterpret_cast<decltype(&::function)>(library.symbol(#function))

namespace ingot::cuda {

/// The functions of NVIDIA's driver.
struct Api {
  SharedLibrary library;
  INGOT_IMPORT(cuInit);
  INGOT_IMPORT(cuGetErrorName);
  INGOT_IMPORT(cuGetErrorString);
  INGOT_IMPORT(cuDriverGetVersion);
  INGOT_IMPORT(cuDeviceGet);
  INGOT_IMPORT(cuDeviceGetCount);
  INGOT_IMPORT(cuDeviceGetName);
  INGOT_IMPORT(cuDeviceGetAttribute);
  INGOT_IMPORT(cuDevicePrimaryCtxRetain);
  INGOT_IMPORT(cuCtxGetCurrent);
  INGOT_IMPORT(cuCtxSetCurrent);
  INGOT_IMPORT(cuCtxPushCurrent);
  INGOT_IMPORT(cuCtxPopCurrent);
  INGOT_IMPORT(cuCtxSynchronize);

  INGOT_IMPORT(cuMemAlloc);
  INGOT_IMPORT(cuMemFree);
  INGOT_IMPORT(cuMemHostAlloc);
  INGOT_IMPORT(cuMemFreeHost);
  INGOT_IMPORT(cuMemcpyHtoDAsync);
  INGOT_IMPORT(cuMemcpyDtoHAsync);
  INGOT_IMPORT(cuMemcpyDtoDAsync);
  INGOT_IMPORT(cuMemsetD8Async);

  INGOT_IMPORT(cuStreamCreate);
  INGOT_IMPORT(cuStreamDestroy);
  INGOT_IMPORT(cuStreamSynchronize);
  INGOT_IMPORT(cuStreamGetId);
  INGOT_IMPORT(cuStreamWaitEvent);
  INGOT_IMPORT(cuLaunchHostFunc);
  INGOT_IMPORT(cuEventCreate);
  INGOT_IMPORT(cuEventDestroy);
  INGOT_IMPORT(cuEventRecord);
  INGOT_IMPORT(cuEventQuery);
  INGOT_IMPORT(cuEventSynchronize);
  INGOT_IMPORT(cuEventElapsedTime);

  INGOT_IMPORT(cuModuleLoadData);
  INGOT_IMPORT(cuModuleUnload);
  INGOT_IMPORT(cuModuleGetFunction);
  INGOT_IMPORT(cuFuncGetAttribute);
  INGOT_IMPORT(cuFuncSetAttribute);
  INGOT_IMPORT(cuLaunchKernelEx);
  INGOT_IMPORT(cuTensorMapEncodeTiled);
  INGOT_IMPORT(cuTensorMapEncodeIm2col);

  INGOT_IMPORT(cuGraphCreate);
  INGOT_IMPORT(cuGraphDestroy);
  INGOT_IMPORT(cuGraphAddKernelNode);
  INGOT_IMPORT(cuGraphAddDependencies);
  INGOT_IMPORT(cuGraphKernelNodeSetAttribute);
  INGOT_IMPORT(cuStreamBeginCaptureToGraph);
  INGOT_IMPORT(cuStreamGetCaptureInfo);
  INGOT_IMPORT(cuStreamEndCapture);
  INGOT_IMPORT(cuGraphInstantiate);
  INGOT_IMPORT(cuGraphExecDestroy);
  INGOT_IMPORT(cuGraphExecKernelNodeSetParams);
  INGOT_IMPORT(cuGraphLaunch);
  INGOT_IMPORT(cuThreadExchangeStreamCaptureMode);
  INGOT_IMPORT(cuUserObjectCreate);
  INGOT_IMPORT(cuUserObjectRelease);
  INGOT_IMPORT(cuGraphRetainUserObject);
};

/// Loads and starts the driver on first use. Throws a DeviceError if there is none, or no GPU.
const Api& api();

[[noreturn]] void throw_failure(CUresult result, const char* action);

/// Throws a DeviceError that names `action` unless the driver reports success.
inline void check(CUresult result, const char* action) {
  if (result != CUDA_SUCCESS) throw_failure(result, action);
}

}  // namespace ingot::cuda
