#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "quant/layers.h"

namespace ingot::quant {

/// Host copies of the first samples, as many as are worth a second pass. Each says whether it counts.
class FirstSamples {
 public:
  void offer(const Inputs& sample, bool counts);
  const std::vector<std::pair<Inputs, bool>>& all() const { return samples_; }

 private:
  std::vector<std::pair<Inputs, bool>> samples_;
  std::int64_t bytes_ = 0;
};

/// A layer whose weights have been rounded to the nearest of 8 bits' levels.
struct RoundedLayer {
  const Layer& layer;
  const Statistics& input;
  Smoothing smoothing;
  QuantizedWeights& weights;
};

/// Rounds them again by GPTQ, so that the weights of each output channel make up for each other's errors.
void refine(const std::vector<RoundedLayer>& layers, const Model& model, const FirstSamples& samples,
            const Job& job);

}  // namespace ingot::quant
