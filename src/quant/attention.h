#pragma once

#include <array>
#include <optional>

#include "quant/links.h"
#include "quant/statistics.h"

namespace ingot::quant {

/// One input of one node.
struct Edge {
  const ModelNode* reader = nullptr;
  int input = 0;

  const std::string& value() const { return reader->inputs[input]; }
  auto operator<=>(const Edge&) const = default;
};

/// An attention whose queries, keys and values can be rounded to fp8 for the fused kernel.
struct FusedAttention {
  /// Where they enter its products.
  std::array<Edge, 3> operands;
  /// Where to round them: as early as only movement lies between, so that what makes them stores 8 bits.
  std::array<Edge, 3> sources;
  /// What each is multiplied by between the two.
  std::array<double, 3> gains = {1, 1, 1};
  /// What the scores are multiplied by. Absent for one over the root of the head size.
  std::optional<double> scale;

  /// The root mean square of the error that rounding puts in a score, and so the relative one in a weight.
  double score_error(const Statistics& queries, const Statistics& keys) const;
  /// The number of keys, from the shape of the second operand.
  std::int64_t key_count(const Extents& keys) const;
};

/// `path` is one Attention node, or the nodes from the product of queries and keys to that with the values.
std::optional<FusedAttention> as_fused_attention(const ModelGraph& graph, const Links& links,
                                                 const std::vector<const ModelNode*>& path);

}  // namespace ingot::quant
