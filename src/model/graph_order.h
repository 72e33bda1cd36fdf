#pragma once

#include <string>
#include <vector>

#include "ingot/model.h"

namespace ingot {

/// The graphs among a node's attributes.
std::vector<const ModelGraph*> nested_graphs(const ModelNode& node);

/// The names that a graph, with those nested in it, reads from the graphs around it, in order of first use.
std::vector<std::string> outer_names(const ModelGraph& graph);

/// The node's inputs that are present, then the outer names of its nested graphs.
std::vector<std::string> names_read(const ModelNode& node);

/// Puts each node after those that it reads, and otherwise keeps the order. Throws a ModelError for a cycle,
/// or for a value that two nodes define.
void sort_nodes(ModelGraph& graph);

/// The node's name or, if it has none, its operator and first output.
std::string label_of(const ModelNode& node);

}  // namespace ingot
