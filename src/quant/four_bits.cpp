// Holds the weights of matrix products in 4 bits.
#include <algorithm>

#include "base/check.h"
#include "model/graph_order.h"
#include "quant/hessians.h"
#include "quant/overflows.h"
#include "quant/scheme.h"

namespace ingot::quant {
namespace {

/// The inputs whose Hessians are summed in one pass over the samples, with their widths.
using Pass = std::map<std::string, std::int64_t>;

constexpr std::int64_t default_hessian_bytes = std::int64_t{4} << 30;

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

  std::vector<int> candidates() const override {
    std::vector<int> found;
    for (int i = 0; i < std::ssize(layers_); ++i) {
      if (layers_[i].exemption.empty()) found.push_back(i);
    }
    return found;
  }

  Quantized apply(const std::set<int>& chosen) const override {
    Quantized result = {.model = model_, .keep_float = job_.options.keep_float};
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
    if (!replaced.empty()) replace_products(result.model, replaced);
    keep_wide(overflows_, result);
    return result;
  }

 private:
  void replace_products(Model& model,
                        const std::map<const ModelNode*, const FourBitWeights*>& replaced) const {
    ModelGraph& graph = model.graph;
    Editor editor(graph, model_.opsets.at(""));
    graph.nodes.clear();
    for (const ModelNode& node : model_.graph.nodes) {
      if (const auto found = replaced.find(&node); found != replaced.end()) {
        write_product(editor, node, *found->second);
        graph.nodes.back().outputs = node.outputs;
      } else {
        graph.nodes.push_back(node);
      }
    }
    model.opsets.try_emplace("com.microsoft", 1);
    prune(graph, job_.exposed);
  }

  void run_samples(const std::function<void(const Inputs&)>& observe = {}) {
    Calibration calibration = calibrate(model_, with_overflow_probes(model_.graph, links_), job_, observe);
    kept = std::move(calibration.kept);
    overflows_ = find_overflows(model_.graph, links_, calibration);
  }

  /// Layers that read one value share its Hessian.
  std::vector<Pass> plan_passes() const {
    const std::int64_t most_bytes = job_.options.memory_limit.value_or(default_hessian_bytes);
    std::vector<Pass> passes(1);
    std::set<std::string> seen;
    std::int64_t bytes = 0;
    for (const int layer : candidates()) {
      const std::string& value = layers_[layer].node->inputs[0];
      if (!seen.insert(value).second) continue;
      const std::int64_t width = layers_[layer].weights.depth();
      const std::int64_t own_bytes = checked_mul(checked_mul(width, width), sizeof(float));
      if (bytes > 0 && bytes + own_bytes > most_bytes) {
        passes.emplace_back();
        bytes = 0;
      }
      passes.back()[value] = width;
      bytes += own_bytes;
    }
    return passes;
  }

  void round_with_samples() {
    const std::vector<Pass> passes = plan_passes();
    const ErrorFeedback feedback(job_);
    std::vector<Inputs> samples;
    for (const Pass& pass : passes) {
      HessianSums sums(model_, pass, job_);
      if (&pass == &passes.front()) {
        const auto observe = [&](const Inputs& sample) {
          if (!pass.empty()) sums.add(sample);
          if (passes.size() > 1) samples.push_back(copy_to_host(sample));
        };
        run_samples(observe);
      } else {
        for (std::int64_t i = 0; i < std::ssize(samples); ++i) {
          job_.report_progress("calibrating", i);
          sums.add(samples[i]);
        }
      }
      for (const auto& entry : pass) round_readers(entry.first, feedback, sums.take(entry.first));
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

  /// Appends nodes, of which the last gives the MatMul's or the Gemm's result.
  void write_product(Editor& editor, const ModelNode& node, const FourBitWeights& weights) const {
    const std::string name = label_of(node);
    const bool is_transposed = attribute_or<std::int64_t>(node, "transB", 0) != 0;
    const Extents& shape = model_.graph.initializers.at(node.inputs[1]).shape();
    std::string y = editor.fresh(name + "_int4");
    editor.append(
        {name,
         "com.microsoft",
         "MatMulNBits",
         {node.inputs[0], editor.constant(name + "_codes", weights.codes),
          editor.constant(name + "_scales", weights.scales), editor.constant(name + "_zeros", weights.zeros)},
         {y},
         {{"K", shape[is_transposed ? 1 : 0]},
          {"N", shape[is_transposed ? 0 : 1]},
          {"bits", std::int64_t{4}},
          {"block_size", job_.settings.group_size}}});
    const auto scaled = [&](const std::string& value, const char* attribute) {
      const double factor = attribute_or<float>(node, attribute, 1);
      if (factor == 1) return value;
      const Tensor scalar = Tensor::from_doubles(weights.scales.dtype(), {}, {&factor, 1});
      return editor.add(name + "_scaled", "Mul", {value, editor.constant(attribute, scalar)});
    };
    y = scaled(y, "alpha");
    if (!input_of(node, 2).empty() && attribute_or<float>(node, "beta", 1) != 0)
      editor.add(name + "_biased", "Add", {y, scaled(node.inputs[2], "beta")});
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
