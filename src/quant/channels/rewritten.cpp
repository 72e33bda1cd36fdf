#include "quant/channels/rewritten.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <span>
#include <string>
#include <vector>

namespace ingot::quant {

const Layer* Rewritten::layer_of(const ModelNode* node) const {
  const auto layer = std::ranges::find(layers_, node, &Layer::node);
  const bool is_own = layer != layers_.end() && layer->weights.values.defined() &&
                      links_.only_reader(node->inputs[1]) == node;
  return is_own ? &*layer : nullptr;
}

bool Rewritten::owns_vector(const ModelNode& node, int input, std::int64_t length) const {
  const Tensor* vector = float_constant(model_.graph, input_of(node, input));
  return vector != nullptr && vector->rank() > 0 && vector->elements() == length &&
         vector->shape().back() == length && links_.only_reader(node.inputs[input]) == &node;
}

void Rewritten::scale_inputs(const Layer& layer, std::span<const double> factors) {
  const Weights& weights = layer.weights;
  if (weights.axis == 1) return replace(layer.node->inputs[1], scaled_rows(weights.values, factors));
  const std::size_t width = factors.size() / weights.groups;
  std::vector<double> each;
  for (std::int64_t output = 0; output < weights.outputs(); ++output)
    std::ranges::copy(factors.subspan(output / (weights.outputs() / weights.groups) * width, width),
                      std::back_inserter(each));
  replace(layer.node->inputs[1], scaled_rows(weights.values, each));
}

void Rewritten::scale_outputs(const Layer& layer, std::span<const double> factors) {
  for (std::size_t input = 1; input < layer.node->inputs.size(); ++input) {
    const std::string& name = layer.node->inputs[input];
    if (!name.empty()) replace(name, scaled_rows(model_.graph.initializers.at(name), factors));
  }
}

void Rewritten::replace(const std::string& name, const Tensor& tensor) {
  model_.graph.initializers[name] = tensor;
  for (Layer& layer : layers_) {
    if (layer.weights.values.defined() && layer.node->inputs[1] == name) layer.weights.values = tensor;
  }
}

}  // namespace ingot::quant
