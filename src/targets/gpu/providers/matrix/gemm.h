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
    four_bit,  ///< `view` holds the codes of a MatMul4Bit.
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
};

/// A MatMul, MatMul4Bit or Conv as a batched GEMM: C [m, n] = A [m, k] B [k, n].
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

Gemm as_gemm(const StepRequest& request);

/// The type that a GEMM of `operand`s accumulates in.
DType accumulator_type(DType operand);

/// For a kernel's text: the struct `name` that describes how an operand is read.
std::string access_text(std::string_view name, const Operand& operand, const Step& step);
/// The braced initializer of its source: StridedMatrix, GemvOperand, Im2colInput or FourBitWeights. It may
/// use the variable `batch`.
std::string source_text(const Operand& operand, const Step& step, const IndexWriter& sizes);

}  // namespace ingot::gpu
