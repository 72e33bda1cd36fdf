#pragma once

#include <string>

#include "targets/gpu/codegen/kernel_text.h"
#include "targets/gpu/providers/candidate.h"

namespace ingot::gpu {

/// The wave-level MMA (matrix multiply-accumulate) with which a chip multiplies operands of one type.
struct Mma {
  /// `none` is SIMT: plain FMAs.
  TensorCores kind = TensorCores::none;
  /// For one SM, with the operands already in registers.
  double flops_per_microsecond = 1;
  /// Whether float32 operands are split, for three tf32 products. See kernels/matrix/tf32x3.cuh.
  bool tf32x3 = false;

  /// How much of K the tensor cores take at once.
  int step_bytes() const { return kind == TensorCores::mfma ? 64 : 32; }
  /// Whether it comes with its own mainloop, which has buffer loads and may take a single stage.
  bool has_mainloop() const { return kind == TensorCores::mfma || kind == TensorCores::wmma; }
  /// Whether buffer loads fetch this view. Their offsets are bytes, and cannot be negative.
  bool buffers(const View& view) const;
  /// The #include line, and the `Mma` of a kernel's configuration.
  std::string include() const;
  Setting setting() const;
  /// The same for tiles that direct loads fill. If `chained`, operand A is another GEMM's accumulators.
  static Setting direct_setting(bool chained);
};

Mma mma_for(const StepRequest& request, DType operand);
/// The same for sums over `k`, which may be long enough for 3xTF32.
Mma mma_for(const StepRequest& request, DType operand, const Dim& k);

/// Whether a product of these operands is to be split. Over a short `k`, plain sums are more accurate.
bool takes_tf32x3(const StepRequest& request, DType operand, const Dim& k);

/// How many blocks of this size share an SM, if registers allow `by_registers`.
int resident_blocks(const Chip& chip, int shared_bytes, int by_registers);

/// What starting one more kernel costs in a replayed plan.
constexpr double launch_microseconds = 1.0;

}  // namespace ingot::gpu
