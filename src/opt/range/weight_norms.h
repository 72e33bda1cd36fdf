#pragma once

#include "ingot/tensor.h"

/// What bounds need to know of float32 weights. Each reads them at the speed of memory, in the order that
/// they have there.
namespace ingot::opt {

struct Extremes {
  double low = 0;
  double high = 0;
};
/// NaN is passed over.
Extremes extremes_of(const Tensor& weights);

/// The largest among the output channels, which lie along `axis`.
struct ChannelNorms {
  double l1 = 0;
  double l2 = 0;
};
ChannelNorms channel_norms(const Tensor& weights, int axis);

/// Whether every line along `axis` has a weight that is not negative, and one that is not positive.
bool has_both_signs(const Tensor& weights, int axis);

}  // namespace ingot::opt
