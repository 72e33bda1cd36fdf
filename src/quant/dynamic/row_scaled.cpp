// fp8 with no samples. Each projection's weights are rounded with a scale for each output channel, and become
// a DequantizeLinear. The activations stay floats in the model. Where a product has many rows, the optimiser
// rounds each to fp8 with a scale that it finds at run time.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "base/check.h"
#include "ingot/model_builder.h"
#include "quant/scheme.h"

namespace ingot::quant {
namespace {

/// The first with fp8.
constexpr int fp8_opset = 19;

class RowScaled final : public Scheme {
 public:
  RowScaled(const Model& model, std::vector<Layer> layers, const Job& job)
      : model_(model), job_(job), layers_(std::move(layers)) {
    for (Layer& layer : layers_) {
      if (layer.exemption.empty() && layer.kind != Layer::Kind::projection)
        layer.exemption = "it needs calibration samples";
    }
    spare_narrow_layers();
  }

  std::vector<int> candidates() const override { return unexempted(layers_); }

  Quantized apply(const std::set<int>& chosen) const override {
    Quantized result = {.keep_float = job_.options.keep_float};
    std::map<const ModelNode*, const Layer*> lowered;
    for (int i = 0; i < std::ssize(layers_); ++i) {
      const Layer& layer = layers_[i];
      LayerReport& report =
          result.report.emplace_back(LayerReport{label_of(*layer.node), layer.node->op_type});
      report.precision = chosen.contains(i) ? "fp8" : "float";
      report.reason = layer.exemption;
      if (chosen.contains(i)) lowered[layer.node] = &layer;
    }
    result.model = lowered.empty() ? model_ : with_codes(lowered);
    return result;
  }

 private:
  /// A router, or the projection of a few channels at either end, takes little time and passes on all its
  /// error.
  void spare_narrow_layers() {
    const auto width = [&](int layer) {
      return std::min(layers_[layer].weights.outputs(), layers_[layer].weights.depth());
    };
    std::vector<int> sorted = candidates();
    std::ranges::sort(sorted, {}, width);
    for (const int layer : sorted) {
      if (8 * width(layer) < width(sorted[sorted.size() / 2]))
        layers_[layer].exemption = "it is too narrow to gain";
    }
  }

  Model with_codes(const std::map<const ModelNode*, const Layer*>& lowered) const {
    ModelBuilder builder(model_, fp8_opset);
    builder.take_nodes();
    std::map<std::pair<std::string, int>, std::string> rounded;
    for (const ModelNode& source : model_.graph.nodes) {
      ModelNode node = source;
      if (const auto found = lowered.find(&source); found != lowered.end()) {
        job_.report_progress("rounding layers", std::ssize(rounded));
        std::string& weights = rounded[{node.inputs[1], found->second->weights.axis}];
        if (weights.empty()) weights = write_weights(builder, *found->second);
        node.inputs[1] = weights;
      }
      builder.append(node);
    }
    prune(builder.graph(), job_.exposed);
    return builder.build();
  }

  static std::string write_weights(ModelBuilder& b, const Layer& layer) {
    const Weights& weights = layer.weights;
    const Statistics unknown = {.channels = std::vector<Statistics::Channel>(weights.channels())};
    const QuantizedWeights rounded = quantize_weights(weights, unknown, {}, {.is_fp8 = true});
    if (!std::isfinite(rounded.error))
      fail<ModelError>("node '{}' cannot be quantized: its weights are not finite", label_of(*layer.node));
    const std::vector<double> scales(rounded.scales.begin(), rounded.scales.end());
    const std::string& name = layer.node->inputs[1];
    const std::string result = b.fresh(name + "_fp8");
    b.node_into({result}, "DequantizeLinear",
                {b.constant(rounded.codes, name + "_codes"),
                 b.constant(Tensor::from_doubles(weights.values.dtype(), {weights.outputs()}, scales),
                            name + "_scales")},
                {{"axis", weights.axis}}, result);
    return result;
  }

  const Model& model_;
  const Job& job_;
  std::vector<Layer> layers_;
};

}  // namespace

std::unique_ptr<Scheme> row_scaled_scheme(const Model& model, const Links&, std::vector<Layer> layers,
                                          const Job& job) {
  return std::make_unique<RowScaled>(model, std::move(layers), job);
}

}  // namespace ingot::quant
