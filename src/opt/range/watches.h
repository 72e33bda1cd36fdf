#pragma once

#include <unordered_set>

#include "opt/precision.h"
#include "opt/range/bounds.h"

/// Which values to put under an op::Watch, in the float16 form that narrowing gives them.
namespace ingot::opt {

using Watches = std::unordered_set<Value>;

/// The fewest that no overflow gets past. An infinity mostly lives on, as itself or as NaN, in whatever is
/// computed from it. So a value is watched only where that trail would end: before a clamp, a comparison or a
/// softmax, and where it leaves float16. They must go off for NaN too.
Watches watches_at_ends(const Graph& graph, const ValueBounds& bounds, std::span<const Narrowing> narrowing);

/// Every value in which an overflow can begin. With `carriers`, also those that only pass a large one on.
Watches watches_at_sources(const Graph& graph, const ValueBounds& bounds,
                           std::span<const Narrowing> narrowing, bool carriers);

}  // namespace ingot::opt
