#pragma once

#include "ir/builder.h"

namespace ingot::lowering {

/// The weight of a sample at this distance, which is not negative, in Keys' cubic convolution with parameter
/// `a`.
Value cubic_weight(Builder& b, Value distance, double a);

}  // namespace ingot::lowering
