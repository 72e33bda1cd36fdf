#pragma once

#include <string>
#include <vector>

#include "targets/cuda/hopper/gemm_problem.h"

namespace ingot::cuda {

/// One way to divide a GemmProblem among blocks and warpgroups. See kernels/hopper_gemm.cuh.
struct MatrixTiling {
  int rows = 128;
  int columns = 128;
  /// In a team.
  int warpgroups = 1;
  int teams = 1;
  /// On one processor. With room for two, the next kernel can start beside this one too.
  int blocks = 1;
  bool multicast = false;
  int splits = 1;

  int consumers() const { return warpgroups * teams; }
  int cluster() const { return multicast ? 2 : splits; }
  int accumulators_per_thread() const { return rows / warpgroups * columns / 128; }
  int stage_bytes(int row_bytes) const { return (rows + columns) * row_bytes; }
  /// The shared memory that receives the other blocks' sums.
  int incoming_bytes() const;
  int stages(const GemmProblem& problem, const gpu::Chip& chip) const;
  std::string name() const;
};

/// The tilings that make sense for the problem.
std::vector<MatrixTiling> matrix_tilings(const GemmProblem& problem, const gpu::Chip& chip);

double estimated_microseconds(const MatrixTiling& tiling, const GemmProblem& problem,
                              const gpu::StepRequest& request);

}  // namespace ingot::cuda
