#pragma once

#include <string>

#include "ingot/dtype.h"

namespace ingot::cuda {

/// One wgmma: accumulators [64, n] += a [64, K] * b [K, n], over 32 bytes of K.
struct Wgmma {
  DType a = DType::f16;
  DType b = DType::f16;
  int n = 0;
  /// If set, `a` is four registers, and a 16-bit `b` is N-major unless `k_major`. Otherwise both operands are
  /// K-major, in shared memory.
  bool from_registers = false;
  bool k_major = false;
};

/// Whether the instruction takes this type; float32 stands for tf32.
bool is_wgmma_type(DType type);

/// Defines `struct NAME { static void run(accumulators, a, b, bool accumulate); }`.
std::string define_wgmma(const std::string& name, const Wgmma& instruction);

}  // namespace ingot::cuda
