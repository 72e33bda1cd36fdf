#pragma once

#include "opt/precision.h"
#include "opt/range/ranges.h"
#include "opt/range/underflow.h"

namespace ingot::opt {

/// The results and operands that are too small or too large for float16: by the analyses, by the size of a
/// constant, or by what requests have shown.
Misfits find_misfits(const Graph& graph, const ValueBounds& bounds, const Underflows& underflows,
                     const RangeFacts& facts);

}  // namespace ingot::opt
