#pragma once

#include "ingot/options.h"
#include "ir/graph.h"

namespace ingot {
namespace opt {
struct Ranges;
}

/// What a target wants from the optimiser.
struct OptimizeGoals {
  /// Matrix kernels want their reduced axis to come in multiples of this many bytes. 0 leaves narrow
  /// convolutions, such as an RGB stem, as they are.
  int matrix_alignment = 0;
  /// Whether products of 8-bit floats are fast. If not, the same values are multiplied in a wider type.
  bool fp8_products = false;
  /// Whether that holds for the FNUZ formats instead of the usual two.
  bool fp8_is_fnuz = false;
  /// Whether attention over 8-bit floats is faster than over 16-bit ones.
  bool fp8_attention = false;
  /// Whether attention takes its mask in parts: biases, bits and a block map.
  bool split_masks = false;
  /// Whether a GEMM's epilogue can take two adjacent columns at once.
  bool paired_columns = false;
  /// Whether several EmbeddingBags share a launch, so that other lookups in tables do well to become them.
  bool joins_bags = false;
  /// Whether a loop reads a view that runs backwards as quickly as any other.
  bool mirrored_loads = false;
  /// Whether a convolution's epilogue can look up a table in less time than a padded copy takes.
  bool border_tables = false;
  /// In a model compiled for int8 or fp8, the type of the work that stays in floats.
  DType beside_eight_bits = DType::f32;
};

/// Runs every pass over the graph and its subgraphs, narrowing it as `options.precision` asks, and leaves it
/// tidy. The types of its inputs and outputs stay. Narrowing to float16 reads and fills in `ranges`, if
/// given.
void optimize(Graph& graph, const Options& options, const OptimizeGoals& goals,
              opt::Ranges* ranges = nullptr);

}  // namespace ingot
