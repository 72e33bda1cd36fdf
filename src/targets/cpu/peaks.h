#pragma once

#include "schedule/schedule.h"
#include "targets/cpu/simd/routines.h"

namespace ingot::cpu {

/// The time of a step's arithmetic at the rate of a GEMM that stays in the first-level cache, or of its
/// traffic at the rate of a copy from memory, whichever is longer. Both rates are measured once for each
/// number of threads.
double roofline_milliseconds(const Step& step, const Work& work, const Routines& routines);

}  // namespace ingot::cpu
