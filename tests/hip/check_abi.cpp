// Compiles only if the declarations in src/targets/hip agree with those of AMD's headers that are on the
// include path.
#include <cstddef>
#include <type_traits>

#include "hiprtc_abi.h"
#include "targets/hip/abi.h"
#include "targets/hip/vendor/hipblaslt_abi.h"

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
#define SAME_HANDLE(ours, theirs) \
  template <>                     \
  struct Theirs<hip::ours*> {     \
    using Type = theirs;          \
  };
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

#if __has_include(<hipblas-common/hipblas-common.h>)
#include <hip/library_types.h>
#include <hipblas-common/hipblas-common.h>

SAME_TYPE(blas::Status, hipblasStatus_t)
SAME_TYPE(blas::Transform, hipblasOperation_t)
SAME_TYPE(blas::Arithmetic, hipblasComputeType_t)
SAME_TYPE(blas::DataType, hipDataType)

SAME_VALUE(blas::Status::success, HIPBLAS_STATUS_SUCCESS)
SAME_VALUE(blas::Status::invalid_value, HIPBLAS_STATUS_INVALID_VALUE)
SAME_VALUE(blas::Transform::none, HIPBLAS_OP_N)
SAME_VALUE(blas::Transform::transpose, HIPBLAS_OP_T)
SAME_VALUE(blas::Arithmetic::f32, HIPBLAS_COMPUTE_32F)
SAME_VALUE(blas::Arithmetic::tf32, HIPBLAS_COMPUTE_32F_FAST_TF32)
SAME_VALUE(blas::Arithmetic::i32, HIPBLAS_COMPUTE_32I)
SAME_VALUE(blas::DataType::f32, HIP_R_32F)
SAME_VALUE(blas::DataType::f16, HIP_R_16F)
SAME_VALUE(blas::DataType::bf16, HIP_R_16BF)
SAME_VALUE(blas::DataType::i8, HIP_R_8I)
SAME_VALUE(blas::DataType::i32, HIP_R_32I)
SAME_VALUE(blas::DataType::f8e4m3fn, HIP_R_8F_E4M3)
SAME_VALUE(blas::DataType::f8e4m3fnuz, HIP_R_8F_E4M3_FNUZ)
#endif

#if __has_include(<hipblaslt/hipblaslt.h>)
#include <hipblaslt/hipblaslt.h>

SAME_HANDLE(blas::Layout, hipblasLtMatrixLayout_t)
SAME_HANDLE(blas::Product, hipblasLtMatmulDesc_t)
SAME_HANDLE(blas::Preference, hipblasLtMatmulPreference_t)
SAME_TYPE(blas::Epilogue, hipblasLtEpilogue_t)
SAME_TYPE(blas::LayoutAttribute, hipblasLtMatrixLayoutAttribute_t)
SAME_TYPE(blas::ProductAttribute, hipblasLtMatmulDescAttributes_t)
SAME_TYPE(blas::Algorithm, hipblasLtMatmulAlgo_t)
SAME_TYPE(blas::Heuristic, hipblasLtMatmulHeuristicResult_t)

SAME_VALUE(blas::Epilogue::none, HIPBLASLT_EPILOGUE_DEFAULT)
SAME_VALUE(blas::Epilogue::relu, HIPBLASLT_EPILOGUE_RELU)
SAME_VALUE(blas::Epilogue::bias, HIPBLASLT_EPILOGUE_BIAS)
SAME_VALUE(blas::Epilogue::relu_bias, HIPBLASLT_EPILOGUE_RELU_BIAS)
SAME_VALUE(blas::LayoutAttribute::batch_count, HIPBLASLT_MATRIX_LAYOUT_BATCH_COUNT)
SAME_VALUE(blas::LayoutAttribute::batch_stride, HIPBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET)
SAME_VALUE(blas::ProductAttribute::transform_a, HIPBLASLT_MATMUL_DESC_TRANSA)
SAME_VALUE(blas::ProductAttribute::transform_b, HIPBLASLT_MATMUL_DESC_TRANSB)
SAME_VALUE(blas::ProductAttribute::epilogue, HIPBLASLT_MATMUL_DESC_EPILOGUE)
SAME_VALUE(blas::ProductAttribute::bias, HIPBLASLT_MATMUL_DESC_BIAS_POINTER)
SAME_VALUE(blas::ProductAttribute::bias_type, HIPBLASLT_MATMUL_DESC_BIAS_DATA_TYPE)

SAME_FIELD(blas::Algorithm, data)
SAME_FIELD(blas::Algorithm, max_workspace_bytes)
SAME_FIELD(blas::Heuristic, algo)
SAME_FIELD(blas::Heuristic, workspaceSize)
SAME_FIELD(blas::Heuristic, state)
#endif

#define SAME_FUNCTION(name, Result, parameters) \
  static_assert(std::is_same_v<Theirs<Result parameters>::Type*, decltype(signature_of(name))>, #name);
#if __has_include(<hip/hip_runtime_api.h>)
INGOT_HIP_FUNCTIONS(SAME_FUNCTION)
#endif
#if __has_include(<hip/hiprtc.h>)
INGOT_HIPRTC_FUNCTIONS(SAME_FUNCTION)
#endif
#if __has_include(<hipblaslt/hipblaslt.h>)
INGOT_HIPBLASLT_FUNCTIONS(SAME_FUNCTION)
#endif
