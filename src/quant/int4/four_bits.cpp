// Weight-only quantization to 4 bits (W4A16), for GEMMs that are bound by reading their weights. Each becomes
// a MatMulNBits. Weights are rounded by GPTQ if there are samples, and otherwise to nearest. A Hessian is
// quadratic in its layer's width, so the samples run in as many passes as it takes to fit the Hessians in
// memory. Every layer sees the float model's activations, so the error budget may spare any of them.
#include <algorithm>

#include "base/check.h"
#include "ingot/model_builder.h"
#include "quant/feedback/hessians.h"
#include "quant/int4/four_bit_grid.h"
#include "quant/overflows.h"
#include "quant/scheme.h"

namespace ingot::quant {
namespace {

/// The inputs whose Hessians are summed in one pass over the samples.
using Pass = std::vector<HessianRows>;

class FourBits final : public Scheme {
 public:
  FourBits(const Model& model, const Links& links, std::vector<Layer> layers, const Job& job)
      : model_(model), links_(links), job_(job), layers_(std::move(layers)) {
    for (Layer& layer : layers_) {
      if (layer.exemption.empty() && layer.kind != Layer::Kind::projection)
        layer.exemption = "4 bits are for a product with a constant matrix";
    }
    if (job.settings.next_sample && !job.settings.plain) {
      round_with_samples();
      return;
    }
    if (job.settings.next_sample) run_samples();
    for (const int layer : candidates()) round(layer, {}, [](FourBitGrid& grid) { grid.round_to_nearest(); });
  }

  std::vector<int> candidates() const override { return unexempted(layers_); }

  Quantized apply(const std::set<int>& chosen) const override {
    Quantized result = {.keep_float = job_.options.keep_float};
    std::map<const ModelNode*, const FourBitWeights*> replaced;
    for (int i = 0; i < std::ssize(layers_); ++i) {
      const Layer& layer = layers_[i];
      LayerReport& report =
          result.report.emplace_back(LayerReport{label_of(*layer.node), layer.node->op_type});
      if (chosen.contains(i)) {
        replaced[layer.node] = &rounded_.at(i);
        report.precision = "int4";
        report.error = rounded_.at(i).error;
      } else {
        report.precision = "float";
        report.reason = layer.exemption.empty() ? "max_error needs it" : layer.exemption;
        // A model with no quantized layer would be rounded when it is compiled.
        if (chosen.empty() && layer.exemption.empty())
          result.keep_float.push_back(literal_pattern(report.name));
      }
    }
    result.model = replaced.empty() ? model_ : with_products(replaced);
    keep_wide(overflows_, result);
    return result;
  }

 private:
  Model with_products(const std::map<const ModelNode*, const FourBitWeights*>& replaced) const {
    ModelBuilder builder(model_);
    builder.take_nodes();
    for (const ModelNode& node : model_.graph.nodes) {
      if (const auto found = replaced.find(&node); found != replaced.end()) {
        write_product(builder, node, *found->second);
      } else {
        builder.append(node);
      }
    }
    prune(builder.graph(), job_.exposed);
    return builder.build();
  }

  void run_samples(const Observer& observe = {}) {
    Calibration calibration = calibrate(model_, with_overflow_probes(model_.graph, links_), job_, observe);
    kept = std::move(calibration.kept);
    overflows_ = find_overflows(model_.graph, links_, calibration);
  }

  /// Layers that read one value share its Hessian.
  std::vector<Pass> plan_passes() const {
    Pass all;
    std::set<std::string> seen;
    for (const int layer : candidates()) {
      const std::string& value = layers_[layer].node->inputs[0];
      if (seen.insert(value).second) all.push_back({value, layers_[layer].weights.depth()});
    }
    return in_passes(std::move(all), job_);
  }

  void round_with_samples() {
    const std::vector<Pass> passes = plan_passes();
    const ErrorFeedback feedback(job_);
    std::vector<std::pair<Inputs, bool>> samples;
    for (const Pass& pass : passes) {
      HessianSums sums(model_, pass, job_);
      if (&pass == &passes.front()) {
        const auto observe = [&](const Inputs& sample, bool counts) {
          if (!pass.empty()) sums.add(sample, counts);
          if (passes.size() > 1) samples.emplace_back(copy_to_host(sample), counts);
        };
        run_samples(observe);
      } else {
        for (std::int64_t i = 0; i < std::ssize(samples); ++i) {
          job_.report_progress("calibrating", i);
          sums.add(samples[i].first, samples[i].second);
        }
      }
      for (std::size_t i = 0; i < pass.size(); ++i) round_readers(pass[i].value, feedback, sums.take(i));
    }
  }

  void round_readers(const std::string& value, const ErrorFeedback& feedback, const Tensor& hessian) {
    const std::optional<Curvature> curvature = feedback.factor(hessian);
    if (!curvature)
      fail<InputError>("the squares of the value '{}' add up to more than float32 holds", value);
    for (const int layer : candidates()) {
      if (layers_[layer].node->inputs[0] == value)
        round(layer, curvature->diagonal, [&](FourBitGrid& grid) { feedback.round(grid, *curvature); });
    }
  }

  void round(int number, std::span<const float> importance, const std::function<void(FourBitGrid&)>& method) {
    job_.report_progress("rounding layers", std::ssize(rounded_));
    const Layer& layer = layers_[number];
    try {
      FourBitGrid grid(layer.weights, job_.settings.group_size, importance);
      method(grid);
      rounded_[number] = grid.pack();
    } catch (const ModelError& error) {
      fail<ModelError>("node '{}' cannot be quantized: {}", label_of(*layer.node), error.what());
    }
  }

  /// Defines the MatMul's or the Gemm's result: a MatMulNBits, times alpha, plus beta times the bias.
  void write_product(ModelBuilder& b, const ModelNode& node, const FourBitWeights& weights) const {
    const std::string name = label_of(node);
    const bool is_transposed = attribute_or<std::int64_t>(node, "transB", 0) != 0;
    const Extents& shape = model_.graph.initializers.at(node.inputs[1]).shape();
    const float alpha = attribute_or<float>(node, "alpha", 1);
    const float beta = attribute_or<float>(node, "beta", 1);
    const bool is_biased = !input_of(node, 2).empty() && beta != 0;
    const std::string& result = node.outputs[0];

    const std::string product = alpha != 1 || is_biased ? b.fresh(name + "_int4") : result;
    b.node_into({product}, "com.microsoft.MatMulNBits",
                {node.inputs[0], b.constant(weights.codes, name + "_codes"),
                 b.constant(weights.scales, name + "_scales"), b.constant(weights.zeros, name + "_zeros")},
                {{"K", shape[is_transposed ? 1 : 0]},
                 {"N", shape[is_transposed ? 0 : 1]},
                 {"bits", 4},
                 {"block_size", job_.settings.group_size}},
                name);
    const auto scaled = [&](const std::string& value, float factor, bool is_result) {
      if (factor == 1) return value;
      const std::string label = b.fresh(name + "_scaled");
      const std::string output = is_result ? result : label;
      b.node_into({output}, "Mul", {value, b.scalar(factor, weights.scales.dtype())}, {}, label);
      return output;
    };
    const std::string y = scaled(product, alpha, !is_biased);
    if (is_biased)
      b.node_into({result}, "Add", {y, scaled(node.inputs[2], beta, false)}, {}, b.fresh(name + "_biased"));
  }

  const Model& model_;
  const Links& links_;
  const Job& job_;
  Overflows overflows_;
  std::vector<Layer> layers_;
  std::map<int, FourBitWeights> rounded_;
};

}  // namespace

std::unique_ptr<Scheme> four_bit_scheme(const Model& model, const Links& links, std::vector<Layer> layers,
                                        const Job& job) {
  return std::make_unique<FourBits>(model, links, std::move(layers), job);
}

}  // namespace ingot::quant
