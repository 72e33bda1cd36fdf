#pragma once

#include <string>
#include <vector>

#include "schedule/fused.h"
#include "targets/gpu/codegen/kernel_writer.h"
#include "targets/gpu/codegen/tile_code.h"

namespace ingot::gpu {

/// How a kernel sees its operator's result as a batch of matrices. Each list names axes of the epilogue's
/// shape, which one row-major number runs over. Together with `column` they name every axis once.
struct MatrixAxes {
  std::vector<int> batch;
  std::vector<int> rows;
  int column = 0;
};

struct EpilogueCode {
  /// Defines, for the kernel to instantiate with,
  ///
  ///     struct Epilogue {
  ///       using Index = ...;   // int, or long long where the views need it
  ///       using Result = ...;  // float, or double, or the integer type of the operator's result
  ///       static constexpr int width = ...;
  ///       struct Row;      // where one row starts in each view
  ///       struct Columns;  // what was loaded from the views that are the same on every row, such as a bias
  ///       struct Inputs;   // what was loaded from the other views, such as a residual, as it was stored
  ///       static constexpr int widest_input_bytes = ...;  // of an element of those; zero if there are none
  ///       static Row row(const Arguments&, Index batch, Index row);
  ///       static Columns columns(const Arguments&, Index column);
  ///       static Inputs inputs(const Arguments&, const Row&, Index column);
  ///       static void prefetch_inputs(const Arguments&, const Row&, Index column);
  ///       static void store(const Arguments&, const Row&, Index column, const Columns&, const Inputs&,
  ///                         const Result* results);
  ///     };
  ///
  /// Each call covers `width` columns from `column`, a multiple of `width`, and checks no bounds. Loading is
  /// apart from `store` so that a kernel can start many loads before it needs the first. Sizes and strides
  /// are arguments, so one text serves every layer with the same arithmetic.
  std::string source;
  /// A power of two that divides the number of columns. Each view takes the widest accesses that it allows.
  int width = 1;
};

/// Columns and widths are those of the operator's result, so a paired epilogue needs a `widest` of 2 or more.
/// `name` is the struct's. If it keeps a store, whose view must allow whole vectors, `store` has a last
/// parameter `Vector<T, width>* parts` for that, and if it keeps a value, `float* values`.
EpilogueCode write_epilogue(KernelWriter& writer, const Fused& epilogue, const MatrixAxes& axes, int widest,
                            std::string_view name = "Epilogue", const Keeping& keeping = {});

/// The bytes that `Epilogue::Columns` holds for each column, padding aside.
int bytes_per_column(const Fused& epilogue, const MatrixAxes& axes);

}  // namespace ingot::gpu
