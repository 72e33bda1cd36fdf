#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "quant/layers.h"

namespace ingot::quant {

/// A model whose weights change, in ways that leave its results as they are. Its layers are kept in step.
class Rewritten {
 public:
  Rewritten(Model model, const Links& links, std::vector<Layer>& layers)
      : model_(std::move(model)), links_(links), layers_(layers) {}

  const Model& model() const { return model_; }
  const Links& links() const { return links_; }

  /// Null unless the node is a layer with weights that nothing else reads.
  const Layer* layer_of(const ModelNode* node) const;
  /// Whether this input of the node is a float constant of `length` elements, all along its last axis, that
  /// nothing else reads.
  bool owns_vector(const ModelNode& node, int input, std::int64_t length) const;

  /// Multiplies the weights that read each input channel, or that make each output channel.
  void scale_inputs(const Layer& layer, std::span<const double> factors);
  void scale_outputs(const Layer& layer, std::span<const double> factors);

 private:
  void replace(const std::string& name, const Tensor& tensor);

  Model model_;
  const Links& links_;
  std::vector<Layer>& layers_;
};

}  // namespace ingot::quant
