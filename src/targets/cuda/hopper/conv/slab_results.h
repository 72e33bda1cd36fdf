#pragma once

#include <cstdint>
#include <optional>

#include "targets/cuda/hopper/gemm_problem.h"

/// The host's side of kernels/conv/slab_results.cuh.
namespace ingot::cuda {

/// Nothing unless the step is a GEMM or a convolution of 8 or 16 bits, with an epilogue that those kernels
/// can run.
std::optional<GemmProblem> as_plain_gemm(const Step& step, const Schedule& schedule);

/// The adjacent columns that a thread has of `n`: enough for a whole vector, if they are stored as bytes.
int stored_run(const Fused& epilogue, std::int64_t n);

/// The room that a ColumnCache needs for `width` columns of an epilogue.
int column_entry_bytes(const Fused& epilogue, const gpu::MatrixAxes& axes, int width);

}  // namespace ingot::cuda
