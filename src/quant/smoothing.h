#pragma once

#include "quant/encoding.h"
#include "quant/weights.h"

namespace ingot::quant {

/// Evens out the channels of a tensor that these matrices read, where that clearly lowers their error: the
/// weights then carry what made some channels stand out, and the biases each channel's offset.
Smoothing choose_smoothing(const Statistics& input, const std::vector<Weights>& readers,
                           const EncodingRules& rules);

}  // namespace ingot::quant
