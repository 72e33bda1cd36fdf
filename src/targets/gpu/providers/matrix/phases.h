#pragma once

#include <vector>

#include "schedule/schedule.h"

namespace ingot::gpu {

/// A strided transposed convolution as ordinary ones, which multiply nothing in vain: each computes the
/// outputs with one remainder modulo the strides, from the taps that reach them. Adds their weights to the
/// schedule. Empty for any other step, and where that cannot be done.
std::vector<Step> split_into_phases(const Step& step, Schedule& schedule);

}  // namespace ingot::gpu
