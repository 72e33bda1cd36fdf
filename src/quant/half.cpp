// Calibration for fp16 mixed precision. Nothing is rewritten: the samples show which values would overflow,
// and the nodes that make or read those, with any layers that the error budget spares, are named in
// `keep_float` for the optimiser to leave in float32.
#include "opt/rewrite.h"
#include "quant/overflows.h"
#include "quant/scheme.h"

namespace ingot::quant {
namespace {

/// The root mean square of the relative error from rounding two operands to float16.
constexpr double rounding_error = 3e-4;

class Half final : public Scheme {
 public:
  Half(const Model& model, const Links& links, std::vector<Layer> layers, const Job& job)
      : model_(model), job_(job), layers_(std::move(layers)) {
    Calibration calibration = calibrate(model, with_overflow_probes(model.graph, links), job);
    kept = std::move(calibration.kept);
    overflows_ = find_overflows(model.graph, links, calibration);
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
  Overflows overflows_;
};

}  // namespace

std::unique_ptr<Scheme> half_scheme(const Model& model, const Links& links, std::vector<Layer> layers,
                                    const Job& job) {
  return std::make_unique<Half>(model, links, std::move(layers), job);
}

}  // namespace ingot::quant
