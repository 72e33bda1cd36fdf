#pragma once

#include <vector>

#include "targets/gpu/candidate.h"

/// The kernel families behind `general_candidates`.
namespace ingot::gpu {

/// What one launch adds to the cost models' times.
constexpr double launch_microseconds = 1.5;

/// For a canonical loop without reductions, and for one with them. The best by the cost model comes first.
std::vector<Candidate> pointwise_candidates(const Fused& loop, Schedule& schedule, const Chip& chip);
std::vector<Candidate> row_candidates(const Fused& loop, Schedule& schedule, const Chip& chip);

std::vector<Launch> pool_launches(const StepRequest& request);
std::vector<Launch> scan_launches(const StepRequest& request);
std::vector<Launch> compact_launches(const StepRequest& request);
std::vector<Launch> scatter_launches(const StepRequest& request);
std::vector<Launch> nms_launches(const StepRequest& request);
/// op::Sort of dense views.
std::vector<Launch> sort_launches(Schedule& schedule, const View& input, const View& values,
                                  const View& indices, bool descending);

/// The definition of a kernel that calls `loops::function(args)`.
std::string entry_point(int threads, std::string_view function);
/// The definition of a static member function `name(args)` that returns the expression `value`.
std::string accessor(std::string_view name, std::string_view value);
/// Sets a kernel's block size, and its grid of `blocks` by `parts`.
Kernel with_grid(Kernel kernel, int threads, const Dim& blocks, std::int64_t parts = 1);

}  // namespace ingot::gpu
