#pragma once

#include <functional>
#include <vector>

#include "targets/cuda/hopper/gemm_tiles.h"

/// Split-K in two launches. Large tiles move the fewest bytes to the SMs, but a GEMM with few rows has too
/// few of them, and their partial sums are too many for a cluster's shared memory or for one block to add. So
/// the GEMM stores each slice's sums, and an elementwise loop adds them and runs the epilogue, on the whole
/// chip.
namespace ingot::cuda {

/// The forms of a tiling, if any, that fill the chip with slices of K.
void add_sliced_tilings(GemmTiling tiling, const GemmProblem& problem, const gpu::Chip& chip,
                        std::vector<GemmTiling>& tilings);

/// `write` gives the GEMM's kernel, for a step that only stores its sums.
std::vector<gpu::Launch> sliced_launches(
    const gpu::StepRequest& request, const GemmProblem& problem, const GemmTiling& tiling,
    const std::function<gpu::Kernel(const gpu::StepRequest&, const GemmProblem&)>& write);

}  // namespace ingot::cuda
