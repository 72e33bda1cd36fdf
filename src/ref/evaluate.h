#pragma once

#include <span>
#include <vector>

#include "ir/graph.h"

/// The plain evaluator of the primitives: the oracle for every target, and the constant folder. It computes
/// in double or in 64-bit integers, and rounds each node's result to its type.
namespace ingot::ref {

/// The results of one node on host tensors with any strides. Views share their operand's memory. A fault
/// throws an InputError that names the node. `run` is what op::Random reads. Nodes that bind symbols belong
/// to the runtime.
std::vector<Tensor> evaluate(const Node& node, std::span<const Tensor> inputs, Bindings bindings = {},
                             std::uint64_t run = 0);

/// The outputs of a tidy graph.
std::vector<Tensor> evaluate(const Graph& graph, std::span<const Tensor> inputs, Bindings bindings = {},
                             std::uint64_t run = 0);

}  // namespace ingot::ref
