#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "quant/calibration.h"
#include "quant/channels/rewritten.h"

namespace ingot::quant {

/// Values whose channels can be scaled together at no cost: convolutions make them, layers read them, and
/// between lie only steps that commute with a positive factor, such as ReLU, pooling and residual sums.
struct ScalableSet {
  std::int64_t channels = 0;
  int spatial_axes = 0;
  Names values;
  std::vector<const Layer*> makers;
  std::vector<const Layer*> readers;
};

std::vector<ScalableSet> scalable_sets(const ModelGraph& graph, const Rewritten& model);

/// Magnifies the set's narrow channels, in the model and in the statistics, which must be by channel.
void equalise(const ScalableSet& set, Rewritten& model, std::map<Probe, Statistics>& statistics);

}  // namespace ingot::quant
