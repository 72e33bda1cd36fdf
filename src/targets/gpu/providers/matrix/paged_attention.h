#pragma once

#include <string>
#include <vector>

#include "targets/gpu/providers/matrix/attention_tiles.h"

/// What the kernels of an op::PagedAttention share, for a provider that has its own for a prompt's tokens.
namespace ingot::gpu {

/// It refers to the step.
struct PagedProblem {
  explicit PagedProblem(const Step& step);

  /// Whether there are more tokens than sequences. The answer is guarded.
  bool has_prompts() const;
  bool has_fp8_pages() const { return size_of(problem.k.dtype) == 1; }
  /// Lowers the problem's group until it fits so many rows, and gives the number of groups.
  Dim split_groups(int rows);

  const op::PagedAttention& op;
  AttentionProblem problem;
  const View* table;
  const View* sinks;
  Dim tokens;
  /// The most keys that a sequence can have.
  Dim capacity;
};

/// A kernel's Config, with `settings` added, and the start of its body. That defines `problem`, a
/// `PagedAttention` of kernels/matrix/paged_attention.cuh.
std::string paged_kernel_text(const StepRequest& request, const PagedProblem& paged, const Mma& mma,
                              const AttentionTile& tile, std::vector<Setting> settings, int resident,
                              const SplitBuffers& buffers, KernelWriter& writer);

bool suits_paged_decoding(const PagedProblem& paged, const Mma& mma, const Chip& chip);
/// For the tokens that are alone, where runs are cut at each multiple of `tokens_per_tile`.
Kernel paged_decoding_kernel(const StepRequest& request, const Mma& mma, int tokens_per_tile);

}  // namespace ingot::gpu
