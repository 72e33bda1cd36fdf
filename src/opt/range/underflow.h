#pragma once

#include "opt/range/bounds.h"

namespace ingot::opt {

/// Where float16's least numbers would show in a graph's results. The vectors go by node number.
struct Underflows {
  /// The nodes that must give their results in float32, and those that must take their operands so.
  std::vector<bool> gives_small;
  std::vector<bool> reads_small;
  /// For a value that an output scales with: the magnitude of inputs below which it underflows. Otherwise 0.
  std::vector<double> least_input;
};

/// Walks back from what magnifies a small value: a logarithm, a root, a division, a norm with next to no
/// epsilon, and the outputs themselves. It stops where a constant sets the scale, as a bias or an epsilon
/// does. With `inputs_are_small`, everything that the outputs scale with is small.
Underflows find_underflows(const Graph& graph, const ValueBounds& bounds, bool inputs_are_small);

}  // namespace ingot::opt
