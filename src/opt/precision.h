#pragma once

#include <span>
#include <string>
#include <vector>

#include "ir/graph.h"

/// Which of a tidy graph's work can bear to lose precision. Answers are indexed by node number.
namespace ingot::opt {

/// The nodes that lead to an integer, a rounding, an angle or a quantization scale, where a small error
/// becomes a large one. It looks back as far as the nearest large product or norm.
std::vector<bool> needs_every_bit(const Graph& graph);

/// The nodes whose float32 operands and results are to take the 16-bit `type`.
std::vector<bool> nodes_to_narrow(const Graph& graph, DType type, std::span<const std::string> keep_float);

/// Whether a float32 constant is so large or so small that `type` would lose its meaning.
bool is_out_of_range(const Tensor& constant, DType type);

}  // namespace ingot::opt
