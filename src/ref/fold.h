#pragma once

#include <optional>
#include <vector>

#include "ir/builder.h"

namespace ingot::ref {

/// A Builder::Folder that keeps shape arithmetic out of the graph. It turns a small result of small constants
/// into a Constant (Quantize, Dequantize and the Broadcast of floats aside), and integer arithmetic,
/// comparison, selection and movement of Sizes into Sizes or a Constant, guarding where it has to compare.
std::optional<Value> fold_small(Builder& builder, const Node& node);

/// The elements, in row-major order, of a small integer value that is a Constant, Sizes, or a cast of Sizes.
std::optional<std::vector<Dim>> known_sizes(Value value);

/// The multiplications that a value takes, for the primitives that do more than a few for each element.
double multiplications(Value value);

/// Computes a value that depends on no input and no random number, unless that is far more work than reading
/// its weights. The symbols that it depends on are fixed by guards.
std::optional<Tensor> known_tensor(Value value);

}  // namespace ingot::ref
