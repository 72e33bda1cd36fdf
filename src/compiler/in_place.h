#pragma once

#include <span>

#include "lower/lower.h"

namespace ingot::compiler {

/// Where a tied output is its input with some rows replaced, turns the Scatters between them into Updates,
/// and appends their undo logs to the graph's outputs. Any other tie is left alone.
void update_in_place(Lowered& lowered, const LoweringRequest& request);

}  // namespace ingot::compiler
