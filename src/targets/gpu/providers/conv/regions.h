#pragma once

#include <string>
#include <vector>

#include "schedule/region.h"
#include "targets/gpu/providers/candidate.h"

/// The portable kernels that keep a tile on the chip through several layers. They need tensor cores.
namespace ingot::gpu {

/// Each depthwise convolution with the 1 by 1 before it, and with the one after it or its channels' means.
std::vector<Region> separable_regions(const Dataflow& flow);
/// For one of those. Any other step gets none.
std::vector<Candidate> separable_candidates(const StepRequest& request);

/// The tensor core instructions that kernels/conv/row_gemm.cuh runs on.
struct RowGemmMma {
  /// Starts a candidate's name.
  std::string name;
  KernelFamily family = KernelFamily::portable;
  /// The waves that multiply together, and so share each read of the weights.
  int team = 1;
  /// The text that defines the struct `name`, for these operands and `n` columns.
  std::string (*define)(const std::string& name, DType a, DType b, int n) = nullptr;
};
RowGemmMma wave_mma();

/// Each narrow GEMM with the wide one or the loop that makes its input.
std::vector<Region> row_gemm_regions(const Dataflow& flow);
/// For one of those, or for a narrow GEMM alone. Any other step gets none.
std::vector<Candidate> row_gemm_candidates(const StepRequest& request, const RowGemmMma& mma = wave_mma());

}  // namespace ingot::gpu
