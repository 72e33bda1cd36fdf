#pragma once

#include <functional>

#include "targets/cpu/loops/epilogue.h"
#include "targets/cpu/matrix/panels.h"

namespace ingot::cpu {

/// A range of rows and a range of columns.
struct Region {
  std::int64_t row = 0;
  std::int64_t rows = 0;
  std::int64_t column = 0;
  std::int64_t columns = 0;
};

/// Gives a region of a batch's left-hand side as operands with adjacent columns, in place or else in `room`.
using RowSource = std::function<Matrix(std::int64_t batch, const Region& region, const Matrix& room)>;

/// The region of `source` itself if it has room's type and layout, and otherwise a copy in `room`.
Matrix rows_of(const Matrix& source, const Region& region, const Matrix& room);

/// A batch of matrix products, each [rows, depth] by [depth, columns], with their epilogue.
///
/// Threads take blocks of results. A block's sums stay in the second-level cache until the epilogue has used
/// them, and one panel at a time is in the first. No sum's order depends on the number of threads.
struct Gemm {
  const Arithmetic& arithmetic;
  RowSource left;
  const Panels& right;
  const Epilogue& epilogue;
  std::int64_t batches = 1;
  std::int64_t rows = 0;
  std::int64_t depth = 0;
  std::int64_t columns = 0;
  /// Whether the epilogue has the batches beside each other, rather than one below another.
  bool side_by_side = false;

  void run(const Frame& frame) const;
};

}  // namespace ingot::cpu
