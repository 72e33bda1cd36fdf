#pragma once

#include "compiler/plan.h"

namespace ingot::compiler {

/// Splits a tidy graph at its reads, loops and branches. Fills in the plan's routine, its host tasks, and its
/// stages but for their executables. Returns the graph of each stage. That may record guards.
std::vector<std::shared_ptr<const Graph>> split_into_stages(std::shared_ptr<const Graph> graph,
                                                            const Target& target, Plan& plan);

}  // namespace ingot::compiler
