#pragma once

#include <span>

#include "ingot/tensor.h"
#include "quant/statistics.h"

namespace ingot::quant {

/// A layer's constant operand, seen as one row of `depth()` weights for each output channel.
struct Weights {
  Tensor values;
  /// That of the output channels: 0, or 1 for a matrix.
  int axis = 0;
  std::int64_t groups = 1;

  std::int64_t outputs() const { return values.shape()[axis]; }
  std::int64_t depth() const { return values.elements() / outputs(); }
  /// The number of input channels.
  std::int64_t channels() const { return values.shape()[1 - axis] * groups; }
  /// The weights in a row that read one input channel.
  std::int64_t taps() const { return depth() * groups / channels(); }
};

struct WeightRules {
  bool is_fp8 = false;
  /// Otherwise every channel gets the scale of the largest.
  bool per_channel = true;
};

struct QuantizedWeights {
  /// Of the weights' shape.
  Tensor codes;
  std::vector<float> scales;
  /// What to add to each output channel, to undo the smoothing's shifts and the mean of the rounding error.
  std::vector<double> corrections;
  /// The squared error that the rounding leaves in the output, summed over its channels.
  double error = 0;
};

/// Rounds the weights for an input that is smoothed in this way. They must be finite.
QuantizedWeights quantize_weights(const Weights& weights, const Statistics& input, const Smoothing& smoothing,
                                  const WeightRules& rules);

/// For each input channel, the sum of the squares of the weights that read it.
std::vector<double> channel_importance(const Weights& weights);

/// At most `count` of a matrix's output channels, evenly spread.
Weights some_outputs(const Weights& weights, std::int64_t count);

/// Cuts the elements into as many runs as there are factors, and multiplies each by its own.
Tensor scaled_rows(const Tensor& weights, std::span<const double> factors);

}  // namespace ingot::quant
