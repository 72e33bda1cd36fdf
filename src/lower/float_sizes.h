#pragma once

#include <optional>
#include <vector>

#include "ir/graph.h"

namespace ingot::lowering {

/// Exporters take sizes through floats, as in floor(height * 0.5) or ceil(width / 3). If a short float vector
/// is such a formula of symbolic sizes, and float32 computes it without a rounding error that matters, this
/// gives its elements, truncated to integers. It guards the sizes to stay small enough for that.
std::optional<std::vector<Dim>> truncated_sizes(Value value);

}  // namespace ingot::lowering
