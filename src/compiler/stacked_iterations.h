#pragma once

#include <optional>
#include <vector>

#include "ir/builder.h"

namespace ingot::compiler {

/// Several iterations of a loop that run ahead of their conditions. Every iteration's state is kept, the
/// conditions are then computed for all the iterations at once, and the state is picked from the first
/// iteration that says stop. That takes a convergence test's reduction out of the chain of kernels.
///
/// Gives (go, state..., scanned..., iterations taken), as GuardedIterations does. Gives nothing, and leaves
/// only dead nodes, if an iteration too many could fault, if the states are too large to keep, or if no
/// reduction is saved.
std::optional<std::vector<Value>> stacked_iterations(Builder& b, const Node& loop,
                                                     const std::vector<Value>& arguments, int iterations);

}  // namespace ingot::compiler
