#pragma once

#include <optional>
#include <vector>

#include "ir/builder.h"

namespace ingot::runtime {

/// Several turns of a loop that run ahead of their conditions. Every turn's state is kept, the conditions are
/// then computed for all the turns at once, and the state is picked from the first turn that says stop. That
/// takes a convergence test's reduction out of the chain of kernels.
///
/// Gives (go, state..., scanned..., turns taken), as GuardedTurns does. Gives nothing, and leaves only dead
/// nodes, if a turn too many could fault, if the states are too large to keep, or if no reduction is saved.
std::optional<std::vector<Value>> stacked_turns(Builder& b, const Node& loop,
                                                const std::vector<Value>& arguments, int turns);

}  // namespace ingot::runtime
