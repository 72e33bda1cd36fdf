#pragma once

#include <string>
#include <vector>

#include "targets/gpu/codegen/indexing.h"
#include "targets/gpu/codegen/tile.h"

namespace ingot::gpu {

/// How a loop's tiles are numbered: a row number runs over the kept axes, and a chunk number over the
/// reduced.
struct Tiling {
  Tile tile;
  /// These may run past the end of an axis that has two digits.
  std::vector<Indexing::Digit> row_digits;
  std::vector<Indexing::Digit> chunk_digits;

  Dim rows() const;
  Dim chunks() const;
};

/// One digit for each axis that the tile does not span, with the kept axis `fastest`, if given, as the last.
Tiling plain_tiling(const Fused& loop, Tile tile, int fastest = -1);

/// The reductions of each pass. A pass needs the totals of earlier passes only.
std::vector<std::vector<int>> passes_of(const Fused& loop);

/// Defines, for kernels/loops/pointwise.cuh and kernels/loops/rows.cuh, a `struct Loop` with `settings` and
///
///     Index, passes, stores_points, stores_rows
///     Row     where a tile of rows starts in each view, and whether it is `inside` the loop
///     Inputs  what was loaded for one chunk
///     Totals  a `Total` for each reduction
///     row_count(args), chunk_count(args), row(args, number)
///     load_constants(args, row, chunk, inputs), which may precede the PDL wait; then load(...)
///     accumulate<pass>(args, row, chunk, inputs, totals); likewise store(...) and store_rows(...)
///     each_total<pass>(totals, visit), which calls visit(total, slot); the slots count up through all passes
std::string loop_source(KernelWriter& writer, const Fused& loop, const Tiling& tiling,
                        const std::string& settings, const std::string& name = "Loop");

/// For cost models, at the sample sizes.
struct LoopCost {
  double bytes = 0;
  /// Roughly, in machine instructions.
  double instructions_per_point = 0;
};
LoopCost cost_of(const Fused& loop);

/// The axis along which the view moves least far, or -1 if it does not move.
int fastest_axis(const View& view);

}  // namespace ingot::gpu
