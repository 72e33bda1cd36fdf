#pragma once

#include "ir/builder.h"

namespace ingot::lowering {

/// Cuts an axis into consecutive parts of these lengths, which must cover it.
std::vector<Value> split_into(Builder& b, Value x, int axis, const std::vector<Dim>& lengths);

}  // namespace ingot::lowering
