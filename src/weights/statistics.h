#pragma once

#include <array>
#include <functional>
#include <string_view>

#include "weights/weight.h"

/// What the optimiser needs to know of weights, float32 unless it says otherwise. Each is read at the speed
/// of memory, in the order that it has there, and the answer is remembered for later plans.
namespace ingot {

using Statistic = std::array<double, 2>;
/// What `compute` gives for the elements, of any type. It is not called if this `question` has been answered
/// lately for the same key and shape.
Statistic remembered(const Weight& weight, std::string_view question,
                     const std::function<Statistic(const Tensor&)>& compute);

struct Extremes {
  double low = 0;
  double high = 0;
};
/// NaN is passed over.
Extremes extremes_of(const Weight& weights);

/// The largest among the finite elements.
double largest_magnitude(const Weight& weights);

/// The largest among the output channels, which lie along `axis`.
struct ChannelNorms {
  double l1 = 0;
  double l2 = 0;
};
ChannelNorms channel_norms(const Weight& weights, int axis);

/// Whether every line along `axis` has a weight that is not negative, and one that is not positive.
bool has_both_signs(const Weight& weights, int axis);

}  // namespace ingot
