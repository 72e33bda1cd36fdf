#pragma once

#include "quant/encoding.h"
#include "quant/sharing.h"

namespace ingot::quant {

/// How one layer computes in 8 bits.
struct QuantizedLayer {
  const Layer* layer = nullptr;
  /// The type of its operands in the source.
  DType real = DType::f32;
  /// One for each activation that it reads.
  std::vector<Encoding> inputs;
  /// For a projection. Those that read one value have the same smoothing and encoding.
  const Smoothing* smoothing = nullptr;
  /// Null for a product of activations, or an attention.
  const QuantizedWeights* weights = nullptr;
};

struct FamilyEncoding {
  Encoding encoding;
  DType real = DType::f32;
};

struct QdqPlan {
  std::map<const ModelNode*, QuantizedLayer> layers;
  Families families;
  /// By the family's name.
  std::map<std::string, FamilyEncoding> encodings;
  /// The layers that were spared, and so must not read rounded values.
  std::set<const ModelNode*> spared;
};

/// Writes the plan into the model, as QuantizeLinear and DequantizeLinear nodes. The plan and the links point
/// into `source`, which has the same nodes.
Model insert_qdq(const ModelGraph& source, const Model& model, const Links& links, const QdqPlan& plan,
                 const Names& exposed);

/// Whether the layer's bias is absent or is a constant that can take a correction for each channel.
bool has_adjustable_bias(const ModelGraph& graph, const Layer& layer);

}  // namespace ingot::quant
