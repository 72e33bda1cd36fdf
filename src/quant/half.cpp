// Finds the nodes that overflow float16.
#include <cmath>

#include "base/elements.h"
#include "base/format.h"
#include "model/graph_order.h"
#include "opt/rewrite.h"
#include "quant/calibration.h"
#include "quant/scheme.h"

namespace ingot::quant {
namespace {

/// Other data may reach further than the samples did.
constexpr double headroom = 2;
/// Larger values are masks, which the optimiser keeps wide by itself.
constexpr double least_mask = 1e30;
/// The root mean square of the relative error from rounding two operands to float16.
constexpr double rounding_error = 3e-4;

/// Whether the node may give something other than a tensor.
bool may_give_container(const ModelNode& node) {
  return (node.op_type.find("Sequence") != std::string::npos &&
          !is_any(node, {"SequenceAt", "ConcatFromSequence", "ReverseSequence"})) ||
         node.op_type.starts_with("Optional") || is_any(node, {"Identity", "If", "Loop"});
}

class Half final : public Scheme {
 public:
  Half(const Model& model, const Links& links, std::vector<Layer> layers, const Job& job)
      : model_(model), job_(job), layers_(std::move(layers)) {
    // The fused attention kernel holds its scores in float32.
    const std::set<const ModelNode*> attention = attention_nodes(model.graph, links);
    std::vector<Probe> probes;
    const auto watch = [&](const std::string& value) {
      const auto& readers = links.readers(value);
      const bool is_score = attention.contains(links.producer(value)) &&
                            std::any_of(readers.begin(), readers.end(),
                                        [&](const ModelNode* node) { return attention.contains(node); });
      if (!is_score && (!readers.empty() || links.is_exposed(value)))
        probes.push_back({.value = value, .detail = Probe::Detail::magnitude});
    };
    for (const ValueInfo& input : model.graph.inputs) {
      if (!input.is_sequence && !input.is_optional) watch(input.name);
    }
    for (const ModelNode& node : model.graph.nodes) {
      if (!may_give_container(node) && !is_any(node, {"Constant", "Shape", "Size"}))
        std::for_each(node.outputs.begin(), node.outputs.end(), watch);
    }
    Calibration calibration = calibrate(model, probes, job);
    kept = std::move(calibration.kept);
    for (const auto& [probe, statistics] : calibration.statistics) {
      const double magnitude = statistics.channels[0].high;
      if (statistics.dtype != DType::f32 || magnitude * headroom <= largest_value(DType::f16) ||
          magnitude >= least_mask)
        continue;
      const std::string reason = text("the value '{}' reaches {:.3g}", probe.value, magnitude);
      overflows_.try_emplace(links.producer(probe.value), reason);
      for (const ModelNode* reader : links.readers(probe.value)) overflows_.try_emplace(reader, reason);
    }
  }

  std::vector<int> candidates() const override {
    std::vector<int> found;
    for (int i = 0; i < std::ssize(layers_); ++i) {
      if (!overflows_.contains(layers_[i].node) && !is_named(*layers_[i].node)) found.push_back(i);
    }
    return found;
  }

  Quantized apply(const std::set<int>& chosen) const override {
    std::map<const ModelNode*, std::string> reasons = overflows_;
    for (int i = 0; i < std::ssize(layers_); ++i) {
      const ModelNode& node = *layers_[i].node;
      reasons.try_emplace(&node, chosen.contains(i) ? ""
                                 : is_named(node)   ? "keep_float names it"
                                                    : "max_error needs it");
    }
    Quantized result = {.model = model_, .keep_float = job_.options.keep_float};
    for (const ModelNode& node : model_.graph.nodes) {
      const auto reason = reasons.find(&node);
      if (reason == reasons.end()) continue;
      const bool is_wide = !reason->second.empty();
      result.report.push_back({label_of(node), node.op_type, is_wide ? "fp32" : "fp16", reason->second,
                               is_wide ? 0 : rounding_error});
      if (is_wide && !is_named(node)) result.keep_float.push_back(literal_pattern(label_of(node)));
    }
    return result;
  }

 private:
  bool is_named(const ModelNode& node) const {
    return opt::matches_any(job_.options.keep_float, std::make_shared<const std::string>(label_of(node)));
  }

  const Model& model_;
  const Job& job_;
  std::vector<Layer> layers_;
  std::map<const ModelNode*, std::string> overflows_;
};

}  // namespace

std::unique_ptr<Scheme> half_scheme(const Model& model, const Links& links, std::vector<Layer> layers,
                                    const Job& job) {
  return std::make_unique<Half>(model, links, std::move(layers), job);
}

}  // namespace ingot::quant
