#pragma once

#include <string>

#include "targets/gpu/providers/matrix/gemm.h"

namespace ingot::gpu {

/// A GroupedMatMul's rows, sorted by their matrices into tiles. See kernels/matrix/routing.cuh.
class Routing {
 public:
  /// Adds its scratch to the schedule.
  Routing(const StepRequest& request, int tile_m);

  /// The GEMM over all the tiles that there may be, from one whose batches are the rows.
  Gemm sorted(const Gemm& by_rows) const;
  /// The kernel that has to run first.
  Kernel sorting_kernel() const;

  // The parts of the tiled GEMM's text.
  /// Defines `RoutedEpilogue`, after `Epilogue`.
  std::string epilogue_text(KernelWriter& writer) const;
  /// Statements that end `shape` with this block's rows, and define `matrix`.
  std::string tile_text(KernelWriter& writer) const;

 private:
  std::string routes_text(KernelWriter& writer) const;

  StepRequest request_;
  int tile_m_;
  Dim tile_count_;
  View tiles_;
  View order_;
};

/// For the cost model: the GEMM over the tiles that evenly spread rows would fill.
Gemm typical_sorted_gemm(const Gemm& by_rows, int tile_m);

constexpr double sorting_microseconds = 4;

}  // namespace ingot::gpu
