// Cross-layer equalisation. A tensor in int8 has one step for all its channels, so a narrow channel that
// large weights read is mostly noise. The convolutions that make it can magnify it, since each of their
// output channels has a scale of its own, and its readers' weights shrink to match.
#include "quant/channels/equalisation.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <map>
#include <numeric>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

namespace ingot::quant {
namespace {

/// At 1 the ranges would become equal, and leave a channel no room for more than the samples showed.
constexpr double strength = 0.75;
constexpr double least_factor = 1.0 / 32;
/// Fewer values than this understate a channel's range, so it is given room in proportion to the root.
constexpr double enough_values = 8192;
/// No channel is magnified further than leaves its noise at this share of the average channel's.
constexpr double least_share_of_noise = 0.25;

/// Whether the node averages each channel of an image.
bool pools_globally(const ModelNode& node, const ModelGraph& graph, int spatial_axes) {
  if (!is_any(node, {"ReduceMean"})) return is_any(node, {"GlobalAveragePool", "GlobalMaxPool"});
  const auto given = graph.initializers.find(input_of(node, 1));
  const Extents axes =
      given != graph.initializers.end() ? given->second.to_integers() : attribute_or(node, "axes", Extents());
  return std::ssize(axes) == spatial_axes && std::ranges::all_of(axes, [&](std::int64_t axis) {
           return axis >= 2 || (axis < 0 && axis >= -spatial_axes);
         });
}

class Search {
 public:
  Search(const ModelGraph& graph, const Rewritten& model, const Layer& first)
      : graph_(graph), model_(model), links_(model.links()) {
    set_ = {first.weights.outputs(), first.weights.values.rank() - 2, {first.node->outputs[0]}};
  }

  /// Adds each value that it looks at to `seen`.
  std::optional<ScalableSet> run(std::set<std::string>& seen) {
    for (std::size_t i = 0; i < set_.values.size(); ++i) {
      const std::string value = set_.values[i];
      seen.insert(value);
      const auto accepts = [&](const ModelNode* reader) { return accepts_reader(*reader, value); };
      if (links_.is_exposed(value) || !accepts_maker(links_.producer(value)) ||
          !std::ranges::all_of(links_.readers(value), accepts))
        return std::nullopt;
    }
    return set_;
  }

 private:
  void add(const std::string& value) {
    if (std::ranges::count(set_.values, value) == 0) set_.values.push_back(value);
  }

  /// Takes in the values on both sides of a step that commutes with the factors.
  bool passes(const ModelNode& node) {
    const bool is_sum = is_any(node, {"Add"});
    if (!is_sum && !(is_any(node, {"Relu", "LeakyRelu", "Identity", "MaxPool", "AveragePool"}) &&
                     node.outputs.size() == 1))
      return false;
    for (const std::string& value : node.inputs) add(value);
    add(node.outputs[0]);
    return true;
  }

  bool accepts_maker(const ModelNode* node) {
    const Layer* layer = node != nullptr && is_any(*node, {"Conv"}) ? model_.layer_of(node) : nullptr;
    if (layer == nullptr) return node != nullptr && passes(*node);
    set_.makers.push_back(layer);
    return layer->weights.outputs() == set_.channels &&
           layer->weights.values.rank() == set_.spatial_axes + 2 &&
           (input_of(*node, 2).empty() || model_.owns_vector(*node, 2, set_.channels));
  }

  bool accepts_reader(const ModelNode& node, const std::string& value) {
    if (pools_globally(node, graph_, set_.spatial_axes)) return accepts_classifier(node);
    const Layer* layer = is_any(node, {"Conv"}) ? model_.layer_of(&node) : nullptr;
    if (layer == nullptr) return passes(node);
    set_.readers.push_back(layer);
    return node.inputs[0] == value && layer->weights.channels() == set_.channels;
  }

  /// The pooled channels must go, through a change of shape at most, to one projection.
  bool accepts_classifier(const ModelNode& pool) {
    const ModelNode* last = &pool;
    const ModelNode* next = links_.only_reader(pool.outputs[0]);
    if (next != nullptr && is_any(*next, {"Flatten", "Reshape", "Squeeze"})) {
      last = next;
      next = links_.only_reader(last->outputs[0]);
    }
    const Layer* layer = next != nullptr ? model_.layer_of(next) : nullptr;
    if (layer == nullptr || layer->kind != Layer::Kind::projection || next->inputs[0] != last->outputs[0])
      return false;
    set_.readers.push_back(layer);
    return layer->weights.channels() == set_.channels;
  }

  const ModelGraph& graph_;
  const Rewritten& model_;
  const Links& links_;
  ScalableSet set_;
};

void divide(Statistics& statistics, const std::vector<double>& factors) {
  for (std::size_t c = 0; c < factors.size(); ++c) {
    Statistics::Channel& channel = statistics.channels[c];
    for (double* value : {&channel.low, &channel.high, &channel.next_low, &channel.next_high, &channel.sum})
      *value /= factors[c];
    channel.squares /= factors[c] * factors[c];
  }
  for (Statistics::Element& element : statistics.picked)
    element.value /= static_cast<float>(factors[element.channel]);
}

/// Raises each of `shares` to its channel's range over the tensor's.
void take_in(std::vector<double>& shares, const Statistics& statistics) {
  const auto range = [](const Statistics::Channel& channel) { return std::max(channel.high, -channel.low); };
  const double widest = range(*std::ranges::max_element(statistics.channels, {}, range));
  for (std::size_t c = 0; c < shares.size() && widest > 0; ++c)
    shares[c] = std::max(shares[c], range(statistics.channels[c]) / widest);
}

double mean_of(const std::vector<double>& values) {
  return std::accumulate(values.begin(), values.end(), 0.0) / static_cast<double>(values.size());
}

}  // namespace

std::vector<ScalableSet> scalable_sets(const ModelGraph& graph, const Rewritten& model) {
  std::vector<ScalableSet> sets;
  std::set<std::string> seen;
  for (const ModelNode& node : graph.nodes) {
    const Layer* layer = is_any(node, {"Conv"}) ? model.layer_of(&node) : nullptr;
    if (layer == nullptr || layer->weights.outputs() == 1 || seen.contains(node.outputs[0])) continue;
    if (std::optional<ScalableSet> set = Search(graph, model, *layer).run(seen))
      sets.push_back(std::move(*set));
  }
  return sets;
}

void equalise(const ScalableSet& set, Rewritten& model, std::map<Probe, Statistics>& statistics) {
  std::set<std::string> values(set.values.begin(), set.values.end());
  std::vector<double> importance(set.channels);
  for (const Layer* reader : set.readers) {
    values.insert(reader->node->inputs[0]);
    const std::vector<double> own = channel_importance(reader->weights);
    const double mean = mean_of(own);
    for (std::size_t c = 0; c < own.size() && mean > 0; ++c) importance[c] += own[c] / mean;
  }
  std::vector<Statistics*> rounded;
  for (auto& [probe, seen] : statistics) {
    if (values.contains(probe.value) && probe.channels == set.channels) rounded.push_back(&seen);
  }
  std::vector<double> factors(set.channels);
  double values_seen = 1;
  for (const Statistics* seen : rounded) {
    take_in(factors, *seen);
    values_seen =
        std::max(values_seen, static_cast<double>(seen->elements) / static_cast<double>(set.channels));
  }
  const double room = std::sqrt(std::max(enough_values / values_seen, 1.0));
  std::vector<double> noises(set.channels);
  for (std::size_t c = 0; c < factors.size(); ++c) {
    factors[c] = std::pow(std::min(room * factors[c], 1.0), strength);
    noises[c] = factors[c] * factors[c] * importance[c];
  }
  const double least_noise = least_share_of_noise * mean_of(noises);
  if (!std::isnormal(least_noise)) return;
  std::vector<double> gains(set.channels);
  for (std::size_t c = 0; c < factors.size(); ++c) {
    factors[c] = std::clamp(std::max(factors[c], std::sqrt(least_noise / importance[c])), least_factor, 1.0);
    gains[c] = 1 / factors[c];
  }
  for (Statistics* seen : rounded) divide(*seen, factors);
  for (const Layer* maker : set.makers) model.scale_outputs(*maker, gains);
  for (const Layer* reader : set.readers) model.scale_inputs(*reader, factors);
}

}  // namespace ingot::quant
