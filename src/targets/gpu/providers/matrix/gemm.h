#pragma once

#include <optional>
#include <string>

#include "targets/gpu/codegen/epilogue.h"
#include "targets/gpu/codegen/kernel_text.h"
#include "targets/gpu/providers/candidate.h"

namespace ingot::gpu {

/// Operand A or B of a GEMM: for each batch, positions (along M or N) by K.
struct Operand {
  enum class Kind : std::uint8_t {
    strided,   ///< `view` is [batch..., positions, K].
    im2col,    ///< `view` is a convolution's input.
    encoded,   ///< `view` holds the codes.
    gathered,  ///< `view` is [m, slots, 1, K], whose rows are read in `order`.
  };

  Kind kind = Kind::strided;
  View view;
  /// What the MMA multiplies.
  DType dtype = DType::f32;
  bool k_major = true;
  /// Elements in the aligned vectors that lie along the fastest axis.
  int width = 1;
  bool constant = false;
  /// For im2col: whether to keep inputs in L1, for the taps that read them again.
  bool reread = false;
  /// Whether buffer loads fetch it: see `Mma::buffers`.
  bool buffered = false;
  /// For codes: whether the chip has an instruction that makes pairs of `dtype` of them.
  bool converted = false;
  /// Whether the view's first axis is a GroupedMatMul's matrices.
  bool indexed = false;
  std::optional<WeightEncoding> encoding;
  View order;
};

/// A MatMul, GroupedMatMul or Conv as a batched GEMM: C [m, n] = A [m, k] B [k, n]. Each row of a
/// GroupedMatMul is a batch, until routing.h sorts them.
struct Gemm {
  Dim batches = 1;
  Dim m;
  Dim n;
  Dim k;
  Operand a;
  Operand b;
  MatrixAxes axes;
  /// Whether the batches are a convolution's groups, whose columns lie side by side in the result.
  bool grouped = false;
  /// Whether it needs 64-bit indices.
  bool wide = false;
};

/// Repacks the constant 4-bit codes that 16-bit activations meet in whole runs of 32. It depends on no other
/// size, so every plan and every kernel reads the same copy.
void interleave_codes(Schedule& schedule);

Gemm as_gemm(const StepRequest& request);

/// Whether a MatMul by encoded weights is bound by reading them. Its kernels differ so much from those for
/// many rows that the answer is guarded.
bool has_few_rows(const Gemm& gemm);

/// The bytes of B, with any scales, that all the batches read if they share none, at the samples.
double weight_bytes(const Gemm& gemm);

/// The type that a GEMM of `operand`s accumulates in.
DType accumulator_type(DType operand);

/// For a kernel's text: the struct `name` that describes how an operand is read.
std::string access_text(std::string_view name, const Operand& operand, const Step& step);
/// The braced initializer of its source: StridedMatrix, GemvOperand, Im2colInput, EncodedWeights or
/// GatheredRows. It may use the variable `batch`, or if it is indexed, `matrix`.
std::string source_text(const Operand& operand, const Step& step, const IndexWriter& sizes);

}  // namespace ingot::gpu
