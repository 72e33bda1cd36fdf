#pragma once

#include <optional>
#include <vector>

#include "targets/gpu/codegen/kernel_writer.h"
#include "targets/gpu/codegen/tile.h"
#include "targets/gpu/providers/candidate.h"

/// The kernel families behind `general_candidates`.
namespace ingot::gpu {

/// What one launch adds to the cost models' times.
constexpr double launch_microseconds = 1.5;

/// For a canonical loop without reductions, and for one with them. The best by the cost model comes first.
std::vector<Candidate> pointwise_candidates(const Fused& loop, Schedule& schedule, const Chip& chip);
std::vector<Candidate> row_candidates(const Fused& loop, Schedule& schedule, const Chip& chip);

/// For a norm whose rows are a few channels of every pixel.
std::optional<Candidate> moments_candidate(const Fused& loop, Schedule& schedule, const Chip& chip);

/// For one of `chain_regions`.
std::vector<Candidate> chain_candidates(const StepRequest& request);

/// A tile that gives the widest store one full vector, so that a wave's stores leave no gaps. It spans short
/// trailing axes, whose coordinates are then known to the compiler.
Tile tile_along_stores(const Fused& loop);
/// Defines the `Scatter` of an Update with distinct rows, which takes vectors of `update_width`.
std::string update_source(KernelWriter& writer, const Step& step);
int update_width(const Step& step);

std::vector<Launch> pool_launches(const StepRequest& request);
std::vector<Launch> scan_launches(const StepRequest& request);
std::vector<Launch> compact_launches(const StepRequest& request);
std::vector<Launch> scatter_launches(const StepRequest& request);
std::vector<Launch> nms_launches(const StepRequest& request);
/// op::Sort of dense views, as the whole step or a part of it.
std::vector<Launch> sort_launches(const StepRequest& request, const View& input, const View& values,
                                  const View& indices, bool descending);

/// The length to shape a team of threads for. A symbolic one may turn out longer than a small sample.
std::int64_t planned_length(const Dim& length, std::int64_t least_if_symbolic);
/// Guards a cost to stay below `harmless`, or near its sample. Kernels are right at any size, but a request
/// that is far from the samples deserves kernels of its own.
void guard_growth(const Dim& cost, std::int64_t harmless);
/// The rounds of one thread along a row, and the totals that one launch leaves for the next.
constexpr std::int64_t harmless_rounds = 2048;
constexpr std::int64_t harmless_totals = 1 << 20;

/// The definition of a kernel that calls `loops::function(args)`.
std::string entry_point(int threads, std::string_view function);
/// The definition of a static member function `name(args)` that returns the expression `value`.
std::string accessor(std::string_view name, std::string_view value);
/// Sets a kernel's block size, and its grid of `blocks` by `parts`.
Kernel with_grid(Kernel kernel, int threads, const Dim& blocks, std::int64_t parts = 1);

}  // namespace ingot::gpu
