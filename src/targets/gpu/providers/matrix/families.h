#pragma once

#include <string>
#include <vector>

#include "targets/gpu/providers/candidate.h"
#include "targets/gpu/providers/matrix/gemm.h"

namespace ingot::gpu {

/// Each appends what its kernel can do for the step. The tiled and attention kernels always can.
void add_tiled_candidates(const StepRequest& request, const Gemm& gemm, std::vector<Candidate>& candidates);
void add_gemv_candidates(const StepRequest& request, const Gemm& gemm, std::vector<Candidate>& candidates);
void add_mma_gemv_candidates(const StepRequest& request, const Gemm& gemm,
                             std::vector<Candidate>& candidates);
void add_depthwise_candidates(const StepRequest& request, std::vector<Candidate>& candidates);
void add_attention_candidates(const StepRequest& request, std::vector<Candidate>& candidates);
void add_paged_attention_candidates(const StepRequest& request, std::vector<Candidate>& candidates);

/// What sets one of the two GEMV kernels apart.
struct GemvText {
  /// Of its header and its function.
  std::string name;
  std::string config;
  /// The declaration of `shape`.
  std::string shape;
  int threads = 0;
  /// How many blocks must fit an SM's registers, and how many the grid has.
  int resident = 1;
  Dim blocks;
};
/// Adds the operands and the epilogue. The caller sets the shared memory.
Kernel finish_gemv(const StepRequest& request, const Gemm& gemm, const IndexWriter& sizes,
                   const GemvText& parts);

}  // namespace ingot::gpu
