#pragma once

#include "targets/gpu/session.h"

namespace ingot::gpu {

/// The longer of the times that the step's arithmetic and its memory traffic take at the chip's peak rates.
double roofline_milliseconds(const Step& step, const Work& work, const Session& session);

}  // namespace ingot::gpu
