// Chooses between the tensor cores (mma.sync, MFMA or WMMA) and SIMT FMAs for an operand type, and gives the
// rate that the cost models assume. NVIDIA's tensor cores round float32 to tf32, so where that is not allowed
// they take it in parts, or not at all.
#include "targets/gpu/providers/matrix/mma.h"

#include <algorithm>

namespace ingot::gpu {
namespace {

bool suits_tensor_cores(const StepRequest& request, DType operand) {
  const Chip& chip = request.chip;
  switch (operand) {
    case DType::f16:
    case DType::bf16:
    case DType::i8:
    case DType::u8: return true;
    case DType::f32:
      return chip.tensor_cores == TensorCores::mfma ||
             (chip.tensor_cores == TensorCores::mma_sync && request.allow_tf32);
    case DType::f8e4m3fn:
    case DType::f8e5m2: return chip.fp8_tensor_cores && !chip.fp8_is_fnuz;
    case DType::f8e4m3fnuz:
    case DType::f8e5m2fnuz: return chip.fp8_tensor_cores && chip.fp8_is_fnuz;
    default: return false;
  }
}

}  // namespace

bool Mma::buffers(const View& view) const {
  if (!has_mainloop()) return false;
  Dim reach = 1;
  for (int axis = 0; axis < view.rank(); ++axis) {
    if (decide_less(view.strides[axis], 0)) return false;
    reach += (view.shape[axis] - 1) * view.strides[axis];
  }
  return fits_32_bits(reach * size_of(view.dtype));
}

std::string Mma::include() const {
  constexpr const char* by_kind[] = {"simt", "sync", "amd", "amd"};
  return text("#include \"kernels/matrix/mma_{}.cuh\"\n{}", by_kind[static_cast<int>(kind)],
              tf32x3 ? "#include \"kernels/matrix/tf32x3.cuh\"\n" : "");
}

Setting Mma::setting() const {
  if (tf32x3)
    return Setting("template <class A, class B, int m, int n> using Mma = Tf32x3Mma<MmaSync<A, B, m, n>>;");
  constexpr const char* by_kind[] = {"SimtMma", "MmaSync", "AmdMma", "AmdMma"};
  return Setting(text("template <class A, class B, int m, int n> using Mma = {}<A, B, m, n>;",
                      by_kind[static_cast<int>(kind)]));
}

Setting Mma::direct_setting(bool chained) {
  return Setting(
      text("template <class A, class B, int m, int n> using Mma = AmdMma<A, B, m, n, amd::Reads::{}>;",
           chained ? "chained" : "transposed"));
}

Mma mma_for(const StepRequest& request, DType operand) {
  const Chip& chip = request.chip;
  const double peak = chip.flops_per_second * 1e-6 / chip.sms;
  if (chip.tensor_cores != TensorCores::none && suits_tensor_cores(request, operand)) {
    // One instruction covers the same bytes whatever the type, but MFMA's float32 takes four times as long.
    const double slowness = chip.tensor_cores == TensorCores::mfma && operand == DType::f32 ? 4 : 1;
    return {chip.tensor_cores, 0.78 * peak * 2 / static_cast<double>(size_of(operand)) / slowness};
  }
  // WMMA is only a few times as fast as plain FMAs.
  return {TensorCores::none, peak / (size_of(operand) == 8                    ? 40
                                     : chip.tensor_cores == TensorCores::wmma ? 5
                                                                              : 20)};
}

Mma mma_for(const StepRequest& request, DType operand, const Dim& k) {
  if (!takes_tf32x3(request, operand, k)) return mma_for(request, operand);
  // Three products of half the 16-bit rate, and the splitting.
  constexpr double slowness = 11;
  return {TensorCores::mma_sync, mma_for(request, DType::f16).flops_per_microsecond / slowness, true};
}

bool takes_tf32x3(const StepRequest& request, DType operand, const Dim& k) {
  constexpr int shortest_k = 32;
  return operand == DType::f32 && !request.allow_tf32 && request.chip.fast_tf32 &&
         !decide_less(k, shortest_k);
}

int resident_blocks(const Chip& chip, int shared_bytes, int by_registers) {
  // The system keeps a kilobyte for each block, unless one block may have it all.
  const int kept = std::min(1024, chip.shared_bytes_per_sm - chip.shared_bytes_per_block);
  return std::clamp(chip.shared_bytes_per_sm / std::max(shared_bytes + kept, 1), 1, by_registers);
}

}  // namespace ingot::gpu
