#pragma once

#include <functional>
#include <span>
#include <vector>

#include "targets/cpu/loops/epilogue.h"
#include "targets/cpu/matrix/panels.h"

namespace ingot::cpu {

/// A range of rows and a range of columns.
struct Submatrix {
  std::int64_t row = 0;
  std::int64_t rows = 0;
  std::int64_t column = 0;
  std::int64_t columns = 0;
};

/// Gives a part of a batch's A as operands with adjacent columns, in place or else in `room`.
using RowSource = std::function<Matrix(std::int64_t batch, const Submatrix& block, const Matrix& room)>;

/// The part of `source` itself if it has room's type and layout, and otherwise a copy in `room`.
Matrix rows_of(const Matrix& source, const Submatrix& block, const Matrix& room);

/// A batch of GEMMs, each A [M, K] by B [K, N], with their epilogue.
///
/// Threads take blocks of results. A block's accumulators stay in the second-level cache until the epilogue
/// has used them, and one panel at a time is in the first.
struct Gemm {
  const Arithmetic& arithmetic;
  RowSource a;
  const Panels& b;
  const Epilogue& epilogue;
  std::int64_t batches = 1;
  std::int64_t m = 0;
  std::int64_t k = 0;
  std::int64_t n = 0;
  /// Whether the epilogue has the batches beside each other, rather than one below another.
  bool side_by_side = false;

  /// The matrix of B that a batch takes, and the epilogue's rows that it gives: at most M of them.
  struct Route {
    std::int64_t matrix = 0;
    std::span<const std::int64_t> rows;
  };
  /// One for each batch, or none.
  std::vector<Route> routes;

  void run(const Frame& frame) const;
};

}  // namespace ingot::cpu
