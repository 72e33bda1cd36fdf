#pragma once

#include <map>
#include <set>

#include "quant/layers.h"

namespace ingot::quant {

/// The values on the way into quantized convolutions, in families that share one encoding because only
/// movement (a concat, a split, a maximum, a change of shape) lies between them.
struct Families {
  /// Each member's family is named by one of them.
  std::map<std::string, std::string> family_of;
  std::set<const ModelNode*> movers;

  Families(const ModelGraph& graph, const Links& links, const Names& rounded);
};

/// Whether each element of the node's outputs is one of its inputs' elements.
bool only_moves(const ModelNode& node);
/// How many of a moving node's first inputs it moves. The others are shapes and axes.
int moved_inputs(const ModelNode& node);

}  // namespace ingot::quant
