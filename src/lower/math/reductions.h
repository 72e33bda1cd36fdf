#pragma once

#include "ir/builder.h"

namespace ingot::lowering {

/// The position of the largest (Combine::max) or least element along an axis, which stays with size 1. NaN
/// wins. Of equal elements it is the first, or the last.
Value position_of_extreme(Builder& b, Combine combine, Value x, int axis, bool takes_last = false);

}  // namespace ingot::lowering
