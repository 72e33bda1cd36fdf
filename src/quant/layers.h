#pragma once

#include <set>

#include "quant/attention.h"
#include "quant/job.h"
#include "quant/weights.h"

namespace ingot::quant {

/// A Conv, a Gemm, a MatMul or an attention of the outermost graph.
struct Layer {
  enum class Kind : std::uint8_t {
    convolution,
    /// An activation times a constant matrix.
    projection,
    /// Two activations.
    product,
    /// Both products of an attention in fp8, under the node of the first.
    attention,
  };

  const ModelNode* node = nullptr;
  Kind kind = Kind::product;
  /// Undefined for a product or an attention.
  Weights weights;
  std::optional<FusedAttention> attention;
  /// Whether it reads past its input's edge, which makes a zero point cost a copy.
  bool is_padded = false;
  /// Why it is not to be quantized. Empty if it is.
  std::string exemption;
};

std::vector<Layer> find_layers(const ModelGraph& graph, const Links& links, const Job& job);

/// The positions of the layers that have no exemption.
std::vector<int> unexempted(const std::vector<Layer>& layers);

/// The nodes of each spelt-out attention, from the product of queries and keys to the product with values.
std::set<const ModelNode*> attention_nodes(const ModelGraph& graph, const Links& links);

}  // namespace ingot::quant
