#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "ir/graph.h"

namespace ingot::testing {

struct RandomCase {
  std::shared_ptr<Graph> graph;
  /// Dense host tensors.
  std::vector<Tensor> inputs;
  /// The value of each symbol for `inputs`.
  std::vector<std::int64_t> bindings;
};

/// A tidy graph of `dtype` that chains transposes, slices, reshapes and broadcasts into arithmetic,
/// convolution, pooling, matmul, reductions, softmax, norms, pad, gather and concat. It has small odd sizes
/// and several outputs, all finite and of moderate size. One in three has symbolic sizes; the bindings are
/// their samples, so they pass every guard that compiling records.
RandomCase random_graph(std::uint64_t seed, DType dtype = DType::f32);

/// The same graph with inputs of other sizes, if it has symbols and some pass the guards recorded so far.
std::optional<RandomCase> with_other_sizes(const RandomCase& original, std::uint64_t seed);

/// The same graph, with a NaN or an infinity in each input.
RandomCase with_non_finite_inputs(RandomCase original, std::uint64_t seed);

}  // namespace ingot::testing
