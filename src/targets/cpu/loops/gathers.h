#pragma once

#include "targets/cpu/blocks.h"
#include "targets/cpu/simd/routines.h"

namespace ingot::cpu {

/// A tile of a load that has an index, a guard or both: see `Instruction`.
struct Gather {
  Matrix source;
  /// int64 and boolean values. Without data, the index is zero and the guard is true.
  Block index;
  Block guard;
  std::int64_t index_stride = 0;

  /// `to` has the source's type, and adjacent columns.
  void write(const Routines& routines, const Matrix& to, std::int64_t rows, std::int64_t columns) const;
};

}  // namespace ingot::cpu
