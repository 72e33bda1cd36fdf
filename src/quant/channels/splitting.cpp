// Outlier channel splitting. A transformer's feed-forward block has a few neurons that are many times larger
// than the rest. Smoothing moves their range into the next layer's weights, which then set the scale of every
// output channel. So the block gains a few more neurons that are copies of those, and each takes a share of
// the weights.
#include "quant/channels/splitting.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <numeric>
#include <optional>
#include <string>
#include <vector>

namespace ingot::quant {
namespace {

/// Kernels want a whole number of these, and they may add at most a thirty-second to the two layers' work.
constexpr std::int64_t added_channels = 32;
constexpr std::int64_t fewest_channels = 32 * added_channels;
/// The widest channel is an outlier if it is this many times as wide as all but a hundredth of them.
constexpr double least_excess = 2.5;

bool is_scalar(const std::string& value, const Rewritten& model) {
  const Tensor* constant = float_constant(model.model().graph, value);
  if (constant != nullptr) return constant->elements() == 1;
  const ModelNode* maker = model.links().producer(value);
  return maker != nullptr && is_any(*maker, {"Constant"}) &&
         attribute_or(*maker, "value", Tensor()).defined() &&
         attribute_or(*maker, "value", Tensor()).elements() == 1;
}

}  // namespace

/// Collects the values from the projections up to this one, and the constants on the way.
bool Splitting::trace(const std::string& value, const Rewritten& model) {
  if (std::ranges::count(values_, value) > 0) return true;
  const ModelNode* node = model.links().producer(value);
  if (node == nullptr) return false;
  values_.push_back(value);
  const std::int64_t channels = reader_->weights.channels();
  if (const Layer* maker = model.layer_of(node)) {
    constants_.emplace_back(node->inputs[1], maker->weights.axis);
    const bool has_bias = !input_of(*node, 2).empty();
    if (has_bias) constants_.emplace_back(node->inputs[2], -1);
    return maker->kind == Layer::Kind::projection && maker->weights.outputs() == channels &&
           (!has_bias || model.owns_vector(*node, 2, channels));
  }
  if (!is_any(*node, {"Add", "Sub", "Mul", "Div", "Pow", "Erf", "Tanh", "Sigmoid", "Relu", "Gelu", "Swish"}))
    return false;
  for (int i = 0; i < std::ssize(node->inputs); ++i) {
    if (model.owns_vector(*node, i, channels)) {
      constants_.emplace_back(node->inputs[i], -1);
    } else if (!is_scalar(node->inputs[i], model) && !trace(node->inputs[i], model)) {
      return false;
    }
  }
  return true;
}

std::optional<Splitting> Splitting::plan(const Layer& reader, const Statistics& input,
                                         const Rewritten& model) {
  const std::int64_t channels = reader.weights.channels();
  if (channels < fewest_channels || model.layer_of(reader.node) == nullptr) return std::nullopt;
  std::vector<double> ranges;
  for (const Statistics::Channel& channel : input.channels)
    ranges.push_back(std::max(channel.high, -channel.low));
  std::vector<double> sorted = ranges;
  std::ranges::sort(sorted);
  const double usual = sorted[channels - 1 - channels / 100];
  Splitting splitting;
  splitting.reader_ = &reader;
  if (sorted.back() <= least_excess * usual || !splitting.trace(reader.node->inputs[0], model))
    return std::nullopt;
  for (const std::string& value : splitting.values_) {
    const auto is_inside = [&](const ModelNode* node) {
      if (node == reader.node) return value == node->inputs[0] && input_of(*node, 2) != value;
      return model.layer_of(node) == nullptr &&
             std::ranges::count(splitting.values_, node->outputs.at(0)) > 0;
    };
    if (model.links().is_exposed(value) || !std::ranges::all_of(model.links().readers(value), is_inside))
      return std::nullopt;
  }

  // Each copy goes to the channel whose weights would be the largest, once smoothing had evened the ranges.
  std::vector<double> sizes = channel_importance(reader.weights);
  for (std::int64_t c = 0; c < channels; ++c) sizes[c] = std::sqrt(sizes[c]) * std::max(ranges[c], usual);
  splitting.copies_.assign(channels, 1);
  splitting.sources_.resize(channels);
  std::iota(splitting.sources_.begin(), splitting.sources_.end(), 0);
  for (std::int64_t added = 0; added < added_channels; ++added) {
    const std::int64_t c = splitting.sources_.emplace_back(std::ranges::max_element(sizes) - sizes.begin());
    sizes[c] *= splitting.copies_[c] / (splitting.copies_[c] + 1);
    splitting.copies_[c] += 1;
  }
  return splitting;
}

Statistics Splitting::apply(Rewritten& model, const Statistics& input, Smoothing& smoothing) const {
  for (const auto& [name, axis] : constants_) model.take(name, axis, sources_);
  model.take(reader_->node->inputs[1], 1 - reader_->weights.axis, sources_);
  std::vector<double> shares;
  for (const std::int64_t c : sources_) shares.push_back(1 / copies_[c]);
  model.scale_inputs(*reader_, shares);
  Statistics wider = input;
  wider.elements = input.elements / std::ssize(copies_) * std::ssize(sources_);
  for (std::size_t i = copies_.size(); i < sources_.size(); ++i) {
    wider.channels.push_back(input.channels[sources_[i]]);
    for (std::vector<float>* list : {&smoothing.shifts, &smoothing.factors}) {
      if (!list->empty()) list->push_back((*list)[sources_[i]]);
    }
  }
  return wider;
}

}  // namespace ingot::quant
