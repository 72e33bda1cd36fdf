#pragma once

#include <cstdint>
#include <functional>

#include "targets/cpu/matrix/gemm.h"

namespace ingot::cpu {

/// The activations of a step that `rounds_activations`, as rows of RoundedBlocks in the step's own memory.
class RoundedRows {
 public:
  RoundedRows(Workshop& shop, Step& step);

  /// K, in whole blocks.
  std::int64_t padded_k(const Frame& frame) const;
  /// Fills every row, from the first row of the matrix that `source` gives for its number.
  void fill(const Frame& frame, const std::function<Matrix(std::int64_t row)>& source) const;
  /// As a RowSource gives it, for a batch that starts at `first_row`.
  Matrix part(const Frame& frame, std::int64_t first_row, const Submatrix& block) const;

 private:
  const Routines& routines_;
  WeightEncoding encoding_;
  Dim k_;
  /// [rows, blocks, bytes].
  View blocks_;
};

}  // namespace ingot::cpu
