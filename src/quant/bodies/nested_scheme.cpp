// Quantization inside If, Loop and Scan. Each body is calibrated as a model of its own, on the values that
// reach it, and its layers are numbered after the outer graph's. Its new weights move to the outermost graph,
// where equal ones are stored once.
#include <algorithm>
#include <cstdint>
#include <cstring>
#include <deque>
#include <functional>
#include <iterator>
#include <map>
#include <memory>
#include <numeric>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "ingot/model_builder.h"
#include "quant/bodies/body.h"
#include "quant/calibration.h"
#include "quant/folding.h"
#include "quant/scheme.h"

namespace ingot::quant {
namespace {

using Renaming = std::map<std::string, std::string>;

void rename(ModelGraph& graph, const Renaming& renaming) {
  const auto apply = [&](std::string& name) {
    if (const auto found = renaming.find(name); found != renaming.end()) name = found->second;
  };
  for (ValueInfo& output : graph.outputs) apply(output.name);
  for (ModelNode& node : graph.nodes) {
    std::ranges::for_each(node.inputs, apply);
    std::ranges::for_each(node.outputs, apply);
    for (auto& [name, attribute] : node.attributes) {
      auto* nested = std::get_if<std::shared_ptr<const ModelGraph>>(&attribute);
      if (nested == nullptr || !*nested) continue;
      auto copy = std::make_shared<ModelGraph>(**nested);
      rename(*copy, renaming);
      *nested = std::move(copy);
    }
  }
}

bool are_equal(const Tensor& a, const Tensor& b) {
  return a.dtype() == b.dtype() && a.shape() == b.shape() &&
         std::memcmp(a.dense().data(), b.dense().data(), a.elements() * size_of(a.dtype())) == 0;
}

/// Puts quantized bodies back into a model, under names that nothing else there has.
class Grafting {
 public:
  explicit Grafting(Model model) : builder_(std::move(model)) {}

  void graft(const Body& body, const Model& before, Model after) {
    std::set<std::string> old_names;
    for (const ModelNode& node : body.graph->nodes)
      old_names.insert(node.outputs.begin(), node.outputs.end());
    Renaming renaming;
    for (const ModelNode& node : after.graph.nodes) {
      for (const std::string& name : node.outputs) {
        if (!name.empty() && !old_names.contains(name)) renaming[name] = builder_.fresh(name);
      }
    }
    std::erase_if(after.graph.initializers, [&](const auto& entry) {
      if (body.graph->initializers.contains(entry.first) || old_names.contains(entry.first)) return false;
      const auto outer = before.graph.initializers.find(entry.first);
      if (outer == before.graph.initializers.end() || outer->second.data() != entry.second.data()) {
        renaming[entry.first] = stored(entry.first, entry.second);
      } else {
        // The outer graph may have had no further use for it.
        builder_.graph().initializers.insert(entry);
      }
      return true;
    });
    rename(after.graph, renaming);
    after.graph.inputs = body.graph->inputs;
    for (ModelNode& node : builder_.graph().nodes) {
      if (node.outputs == body.node->outputs)
        node.attributes[body.attribute] = std::make_shared<const ModelGraph>(std::move(after.graph));
    }
    opsets_.merge(after.opsets);
  }

  Model finish(const Names& exposed) {
    prune(builder_.graph(), exposed);
    Model model = builder_.build();
    model.opsets.merge(opsets_);
    return model;
  }

 private:
  std::string stored(const std::string& hint, const Tensor& tensor) {
    std::vector<std::string>& alike = stored_[tensor.shape()];
    const auto found = std::ranges::find_if(alike, [&](const std::string& name) {
      return are_equal(builder_.graph().initializers.at(name), tensor);
    });
    return found != alike.end() ? *found : alike.emplace_back(builder_.constant(tensor, hint));
  }

  ModelBuilder builder_;
  std::map<Extents, std::vector<std::string>> stored_;
  std::map<std::string, int> opsets_;
};

/// Stands for a body that no sample reaches.
class Unreached final : public Scheme {
 public:
  Unreached(const Model& model, std::vector<Layer> layers) : model_(model), layers_(std::move(layers)) {}

  std::vector<int> candidates() const override { return {}; }

  Quantized apply(const std::set<int>& /*chosen*/) const override {
    Quantized result = {.model = model_};
    for (const Layer& layer : layers_) {
      result.report.push_back({label_of(*layer.node), layer.node->op_type, "float", "no sample reaches it"});
      result.keep_float.push_back(literal_pattern(result.report.back().name));
    }
    return result;
  }

 private:
  const Model& model_;
  std::vector<Layer> layers_;
};

/// A body, with all that its scheme refers to.
struct Part {
  Part(const Body& own, const Model& outer, const Job& outer_job, const std::vector<Inputs>& samples,
       MakeScheme make)
      : body(own),
        source(as_model(own, outer)),
        model(source),
        settings(outer_job.settings),
        job(body_job(outer_job, settings)) {
    settings.max_error.reset();
    job.exposed = exposed_values(model.graph, job.options);
    std::function<std::optional<Inputs>()> rest;
    std::optional<Inputs> first;
    if (settings.next_sample) first = (rest = samples_of(body, outer, outer_job, samples))();
    if (first) declare_inputs(model, *first);
    const bool is_unreached = settings.next_sample && !first;
    settings.next_sample = nullptr;
    if (first) settings.next_sample = [&] { return first ? std::exchange(first, std::nullopt) : rest(); };
    fold_weights(model, job);
    links.emplace(model.graph, job.exposed);
    if (is_unreached && job.options.precision != Precision::int4) {
      scheme = std::make_unique<Unreached>(model, find_layers(model.graph, *links, job));
    } else {
      scheme = nested_scheme(model, *links, job, make);
    }
    settings.next_sample = nullptr;
  }

  Body body;
  Model source;
  Model model;
  Quantization settings;
  Job job;
  std::optional<Links> links;
  std::unique_ptr<Scheme> scheme;
};

class Nested final : public Scheme {
 public:
  Nested(const Model& model, const Links& links, const Job& job, MakeScheme make)
      : settings_(job.settings), job_{job.options,           settings_,  job.compile,   job.exposed,
                                      job.has_fp8_attention, job.device, job.has_budget} {
    std::vector<Inputs> samples;
    if (job.settings.next_sample) {
      settings_.next_sample = [&, number = std::int64_t{0}]() mutable {
        std::optional<Inputs> sample = job.settings.next_sample();
        const bool is_aside = settings_.max_error && !job.has_state() && is_held_out(number++);
        if (sample && !is_aside) samples.push_back(copy_to_host(*sample));
        return sample;
      };
    }
    outer_ = make(model, links, find_layers(model.graph, links, job_), job_);
    kept = std::move(outer_->kept);
    for (const Body& body : bodies_with_layers(model.graph))
      parts_.emplace_back(body, model, job_, samples, make);
    settings_.next_sample = nullptr;
    for (const int layer : outer_->candidates()) layers_.emplace_back(outer_.get(), layer);
    for (const Part& part : parts_) {
      for (const int layer : part.scheme->candidates()) layers_.emplace_back(part.scheme.get(), layer);
    }
  }

  std::vector<int> candidates() const override {
    std::vector<int> all(layers_.size());
    std::iota(all.begin(), all.end(), 0);
    return all;
  }

  Quantized apply(const std::set<int>& chosen) const override {
    std::map<const Scheme*, std::set<int>> own;
    for (const int layer : chosen) own[layers_[layer].first].insert(layers_[layer].second);
    Quantized result = outer_->apply(own[outer_.get()]);
    Grafting grafting(std::move(result.model));
    for (const Part& part : parts_) {
      Quantized inner = part.scheme->apply(own[part.scheme.get()]);
      grafting.graft(part.body, part.source, std::move(inner.model));
      std::ranges::move(inner.report, std::back_inserter(result.report));
      for (std::string& pattern : inner.keep_float) {
        if (std::ranges::count(result.keep_float, pattern) == 0)
          result.keep_float.push_back(std::move(pattern));
      }
    }
    result.model = grafting.finish(job_.exposed);
    return result;
  }

 private:
  Quantization settings_;
  Job job_;
  std::unique_ptr<Scheme> outer_;
  std::deque<Part> parts_;
  /// Each candidate's scheme, and its number there.
  std::vector<std::pair<const Scheme*, int>> layers_;
};

}  // namespace

std::unique_ptr<Scheme> nested_scheme(const Model& model, const Links& links, const Job& job,
                                      MakeScheme make) {
  if (bodies_with_layers(model.graph).empty())
    return make(model, links, find_layers(model.graph, links, job), job);
  return std::make_unique<Nested>(model, links, job, make);
}

}  // namespace ingot::quant
