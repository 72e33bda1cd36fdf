#pragma once

#include <set>

#include "ingot/options.h"
#include "ir/graph.h"

/// The passes that look at more than one node's operands. Each takes a tidy graph and leaves it tidy, does
/// not enter subgraphs, and returns whether it changed anything.
namespace ingot::opt {

/// x / c becomes x * (1 / c) where that is exact or where `precision` rounds it far more, on its way
/// into a convolution or a quantization.
bool multiply_by_reciprocals(Graph& graph, Precision precision);

/// A triangular mask with a finite fill becomes a causal offset where bounds on q and k prove that no score
/// outweighs the fill.
bool prove_masks_causal(Graph& graph);

struct Ranges;
struct RangeAnalysis;

/// What mixed precision shares between a graph and its subgraphs.
struct MixedPrecisionJob {
  DType type = DType::f32;
  std::span<const std::string> keep_float;
  /// Nothing is watched without it.
  Ranges* ranges = nullptr;
  /// Made for the outermost graph, which comes first, and covers its subgraphs.
  std::shared_ptr<RangeAnalysis> analysis;
  /// The subgraphs that the graph around them needs in float32.
  std::set<const Graph*> spared;
};

/// Mixed precision: turns float32 work into work in the job's type, but for the nodes whose names match
/// `keep_float` and those that do not fit it.
bool apply_mixed_precision(Graph& graph, MixedPrecisionJob& job);

/// Joins GEMMs or convolutions of one input with constant weights into one that is then sliced.
bool fuse_horizontally(Graph& graph);

/// Where two GEMMs of one input, or the halves of one GEMM, meet point for point, makes them the even and the
/// odd columns of one.
bool pair_columns(Graph& graph);

/// Many rows by fp8 codes that allow it, or by any if `everywhere`, become a product in fp8, with a scale for
/// each row.
bool quantize_rows(Graph& graph, bool everywhere);

/// Computes only those rows of a product that are read.
bool drop_unread_rows(Graph& graph);

/// Makes RoPE, and any norm of the heads before it, one loop. Rules would undo parts of that.
bool fuse_rotations(Graph& graph);

/// Makes each ungrouped convolution's input channels fill a multiple of `alignment` bytes, or, in a stem
/// of stride 2, a half or a quarter of that.
bool align_convolutions(Graph& graph, int alignment);

}  // namespace ingot::opt
