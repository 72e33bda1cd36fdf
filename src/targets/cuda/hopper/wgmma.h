#pragma once

#include <string>

#include "ingot/dtype.h"

namespace ingot::cuda {

/// One warpgroup instruction: sums [64, columns] += a [64, depth] * b [depth, columns], over 32 bytes of
/// depth.
struct Wgmma {
  DType a = DType::f16;
  DType b = DType::f16;
  int columns = 0;
  /// If set, `a` is four registers, and a 16-bit `b` has its columns adjacent in memory. Otherwise operands
  /// are in shared memory, with their depth adjacent.
  bool from_registers = false;
};

/// Whether the instruction takes this type; float32 stands for tf32.
bool is_product_type(DType type);

/// Defines `struct NAME { static void run(sums, a, b, bool accumulate); }`. The instruction lists every
/// register of the sums, so its text depends on the number of columns.
std::string define_wgmma(const std::string& name, const Wgmma& product);

}  // namespace ingot::cuda
