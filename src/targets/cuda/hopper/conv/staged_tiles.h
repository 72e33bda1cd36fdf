#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "targets/cuda/hopper/gemm_problem.h"
#include "targets/cuda/hopper/hopper.h"

namespace ingot::cuda {

/// The work of kernels/conv/staged_gemm.cuh.
struct StagedProblem {
  const Fused* epilogue = nullptr;
  GemmProblem gemm;
  /// The epilogue's store that is staged or passed on, and its view as rows.
  gpu::Keeping keeping;
  View results;
  bool stages_result = true;
  /// The epilogue's only load that differs between rows, as rows, if it can be staged.
  std::optional<View> residuals;
  /// The second GEMM, if there is one.
  const Fused* last_epilogue = nullptr;
  std::optional<GemmProblem> last;

  int kept_bytes() const { return static_cast<int>(size_of(results.dtype)); }
  /// The adjacent columns that a thread has of the second GEMM, and all that it computes.
  int last_run() const;
  int last_n() const;
};

/// One way to run that kernel, whose Config and problem have the same names.
struct StagedTiling {
  /// Buffers of one kind in shared memory.
  struct Buffers {
    int bytes = 0;
    int count = 0;
  };

  int warpgroups = 0;
  /// On one SM.
  int blocks = 1;
  int tile_n = 0;
  int panel_bytes = 0;
  int chunks_per_block = 0;
  int slices = 1;
  RegisterPlan registers;
  /// The count of `staging` is each warp's, and its bytes are those of all the warps.
  Buffers inputs;
  Buffers weights;
  Buffers last_weights;
  Buffers staging;
  int column_bytes = 0;
  int last_column_bytes = 0;
  double microseconds = 0;

  int tile_m() const { return 64 * warpgroups; }
  int shared_bytes() const;
  std::string name() const;
};

std::vector<StagedTiling> staged_tilings(const StagedProblem& problem, const gpu::StepRequest& request);

}  // namespace ingot::cuda
