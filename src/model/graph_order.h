#pragma once

#include <string>
#include <vector>

#include "ingot/model_node.h"

namespace ingot {

/// The names that a graph, with those nested in it, reads from the graphs around it, in order of first use.
std::vector<std::string> outer_names(const ModelGraph& graph);

/// Puts each node after those that it reads, and otherwise keeps the order. Throws a ModelError for a cycle,
/// or for a value that two nodes define.
void sort_nodes(ModelGraph& graph);

}  // namespace ingot
