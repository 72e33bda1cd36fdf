#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <vector>

namespace ingot::gpu {

/// Orders `count` contenders, which come in the cost model's order, by noisy timings: the best first. `time`
/// measures one of them once more, or gives nothing for one that has failed, which is left out.
///
/// So that the same one wins in every compile, those near the lead are timed in several passes, and a tie
/// goes to the cost model.
std::vector<std::size_t> rank_by_timing(std::size_t count,
                                        const std::function<std::optional<double>(std::size_t)>& time);

}  // namespace ingot::gpu
