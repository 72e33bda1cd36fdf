#pragma once

#include "schedule/region.h"

namespace ingot {

/// Each convolution with its prologue: a loop that computes its whole input, pixel by pixel, for it alone.
std::vector<Region> prologue_regions(const Dataflow& flow);

/// How many of the leading axes of a prologue run over the pixels of `image`. The others run over channels.
int pixel_rank(const Fused& prologue, const View& image);

}  // namespace ingot
