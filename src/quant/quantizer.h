#pragma once

#include "ingot/quantize.h"
#include "runtime/queue.h"

namespace ingot::quant {

/// `ingot::quantize`, on the targets that `open` gives.
Quantized quantize(Model model, const Options& options, const runtime::OpenTarget& open);

/// Quantizes the model if the options have samples, and leaves both as a Program is to keep them. Throws an
/// InputError if 8 bits are asked of a float model without samples.
void apply_quantization(Model& model, Options& options, const runtime::OpenTarget& open);

}  // namespace ingot::quant
