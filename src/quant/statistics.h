#pragma once

#include <cstdint>
#include <vector>

#include "ingot/tensor.h"

namespace ingot::quant {

/// What calibration has seen of one tensor. Its size does not depend on the number of samples.
struct Statistics {
  struct Channel {
    double low = 0;
    double high = 0;
    /// The extremes without the sample that holds `low` or `high`; with one sample, those themselves.
    double next_low = 0;
    double next_high = 0;
    double sum = 0;
    double squares = 0;
  };
  struct Element {
    float value;
    std::int32_t channel;
  };

  DType dtype = DType::f32;
  /// Of the largest sample.
  Extents shape;
  std::int64_t largest_elements = 0;
  /// Exact, over every element.
  std::vector<Channel> channels;
  std::int64_t samples = 0;
  std::int64_t elements = 0;
  /// One in every `stride` of the elements that were brought to the host.
  std::vector<Element> picked;
  std::int64_t stride = 1;

  double mean(std::int64_t channel) const { return average(channels[channel].sum); }
  double mean_square(std::int64_t channel) const { return average(channels[channel].squares); }
  double average(double total) const {
    return elements == 0 ? 0 : total * static_cast<double>(channels.size()) / static_cast<double>(elements);
  }
};

/// Replaces channel c of a tensor by (x - shifts[c]) / factors[c]. Empty changes nothing.
struct Smoothing {
  std::vector<float> shifts;
  std::vector<float> factors;

  float shift(std::int64_t channel) const { return shifts.empty() ? 0 : shifts[channel]; }
  float factor(std::int64_t channel) const { return factors.empty() ? 1 : factors[channel]; }
};

}  // namespace ingot::quant
