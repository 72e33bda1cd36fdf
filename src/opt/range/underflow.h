#pragma once

#include <unordered_map>

#include "opt/range/bounds.h"

namespace ingot::opt {

/// Where float16's least numbers would show, for one node.
struct Underflow {
  /// Whether it must give its result in float32, and take its operands so.
  bool gives_small = false;
  bool reads_small = false;
  /// Whether some result may shrink with it.
  bool is_exposed = false;
  /// The magnitude of inputs below which it underflows to the harm of a result, or 0.
  double least_input = 0;
};
using Underflows = std::unordered_map<const Node*, Underflow>;

/// Walks back, through subgraphs too, from what magnifies a small value: a logarithm, a root, a division, a
/// norm with next to no epsilon, a comparison, and the outputs themselves. It stops where a constant sets the
/// scale, as a bias or an epsilon does. With `inputs_are_small`, all that has a `least_input` is small.
Underflows find_underflows(const Graph& graph, const ValueBounds& bounds, bool inputs_are_small);

}  // namespace ingot::opt
