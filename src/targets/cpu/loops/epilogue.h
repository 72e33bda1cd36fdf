#pragma once

#include <array>
#include <optional>

#include "targets/cpu/loops/tile_runner.h"

namespace ingot::cpu {

/// A step's epilogue, over its results seen as a matrix: one axis gives the columns, and all others the rows.
class Epilogue {
 public:
  Epilogue(const Fused& fused, int column_axis, const Routines& routines);

  /// A float32 epilogue that is only clamp(result + bias + residual), which a GEMM can apply in registers.
  /// The views have two axes and adjacent columns.
  struct Plain {
    View out;
    std::optional<View> bias;
    std::optional<View> residual;
    std::optional<std::array<float, 2>> bounds;
  };
  const std::optional<Plain>& plain() const { return plain_; }

  /// An epilogue that `Routines::requantize` does in one pass. It has the numbers of the program's views.
  struct Requantizing {
    int out = 0;
    ByteEncoding out_encoding;
    int scales = 0;
    int biases = 0;
    int residual = -1;
    ByteEncoding residual_encoding;
  };

  Placement place(const Frame& frame) const { return {program_, frame}; }

  /// Applies the epilogue to blocks of results, on one thread.
  class Runner {
   public:
    Runner(const Epilogue& epilogue, const Placement& placement, std::int64_t most_columns);
    /// `results` has the held type, and starts at this row and column.
    void run(const Matrix& results, std::int64_t row, std::int64_t rows, std::int64_t column,
             std::int64_t columns);

   private:
    void requantize(const Matrix& results, std::int64_t row, std::int64_t rows, std::int64_t column,
                    std::int64_t columns) const;

    const Epilogue& epilogue_;
    const Placement& placement_;
    Tiling tiling_;
    TileRunner runner_;
  };

 private:
  TileProgram program_;
  std::vector<int> pass_;
  std::optional<Plain> plain_;
  std::optional<Requantizing> requantizing_;
};

}  // namespace ingot::cpu
