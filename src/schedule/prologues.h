#pragma once

#include <functional>

#include "schedule/schedule.h"

namespace ingot {

/// Where a loop computes a convolution's whole input and nothing else reads it, makes the loop the
/// convolution's `Step::prologue`, if `is_wanted` accepts the joined step.
void attach_prologues(Schedule& schedule, const std::function<bool(const Step&)>& is_wanted);

/// How many of the leading axes of a step's prologue run over pixels. The others run over channels.
int pixel_rank(const Step& step);

}  // namespace ingot
