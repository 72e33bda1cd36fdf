#pragma once

#include "targets/gpu/tuning/step_choice.h"

namespace ingot::gpu {

/// The cost model is seldom wrong by more than this factor.
constexpr double widest_misjudgement = 2;

/// Equal steps, of which the first is tuned for all, by tuning key.
using StepGroups = std::map<std::string, std::vector<StepChoice*>>;

/// Marks the entries that are worth timing, for the first step of each group. They include a portable one,
/// which the others are checked against.
void draw_up_shortlists(const StepGroups& groups, Tune tune);

}  // namespace ingot::gpu
