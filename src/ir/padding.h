#pragma once

#include <vector>

#include "ir/builder.h"

namespace ingot {

/// Pads x [batch, channels, spatial...] with the rank-0 `fill` wherever the window overhangs it, and changes
/// the window to suit the result.
Value with_explicit_padding(Builder& b, Value x, std::vector<WindowAxis>& window, Value fill);

}  // namespace ingot
