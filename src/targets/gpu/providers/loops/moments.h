#pragma once

#include <optional>
#include <vector>

#include "schedule/epilogue_extras.h"
#include "targets/gpu/providers/candidate.h"

/// The pieces of a GroupNorm that runs as statistics and an elementwise loop.
namespace ingot::gpu {

std::optional<GroupNorm> as_group_norm(const Fused& loop);

/// Adds scratch for the values of a whole group that follow from its sums, and that its points read.
std::vector<Store> place_statistics(const GroupNorm& norm, Schedule& schedule);

/// The launches that find them, by one read of the tensor.
Candidate statistics_candidate(const GroupNorm& norm, const std::vector<Store>& statistics,
                               Schedule& schedule, const Chip& chip);
/// The canonical loop that finds them from a producer's sums.
Fused statistics_from_sums(const GroupMoments& moments);

/// The canonical loop that does the rest.
Fused applying_loop(const GroupNorm& norm, const std::vector<Store>& statistics);

}  // namespace ingot::gpu
