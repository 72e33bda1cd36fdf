#pragma once

#include <vector>

#include "targets/gpu/providers/provider.h"

namespace ingot::cuda {

/// The kernels for sm_90a, which use TMA and wgmma.
std::shared_ptr<const gpu::KernelProvider> hopper_provider();

std::vector<gpu::Candidate> hopper_gemm_candidates(const gpu::StepRequest& request);
std::vector<gpu::Candidate> hopper_gemv_candidates(const gpu::StepRequest& request);
/// For one of `prologue_regions`.
std::vector<gpu::Candidate> hopper_stem_candidates(const gpu::StepRequest& request);
std::vector<gpu::Candidate> hopper_attention_candidates(const gpu::StepRequest& request);
std::vector<gpu::Candidate> hopper_prefill_candidates(const gpu::StepRequest& request);
std::vector<gpu::Candidate> hopper_triangle_candidates(const gpu::StepRequest& request);

/// How a block of consumer warpgroups and one producer shares the register file.
struct RegisterPlan {
  int threads = 0;
  /// What each side sets its count to; 0 where all threads keep the count that they start with.
  int producer = 0;
  int consumer = 0;
  /// What a consumer may use, either way.
  int available = 0;
};

/// For consumers that need `wanted` registers each, in `blocks` blocks on an SM.
RegisterPlan plan_registers(int consumers, int blocks, int wanted);
/// For a block whose producer has a whole warpgroup, since three more warps split operands for 3xTF32.
RegisterPlan plan_splitting_registers(int consumers, int blocks);

}  // namespace ingot::cuda
