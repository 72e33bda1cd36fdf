#pragma once

#include "llm/architecture/architecture.h"
#include "llm/architecture/decoder.h"
#include "llm/checkpoint/parameters.h"

namespace ingot::llm {

/// Leaves every layer's matrices in the loader, rounded to 4 bits by GPTQ on `settings.calibration`.
/// `outline` gives the type of activations and the context.
void calibrate(const Architecture& architecture, ParameterLoader& loader, const DecoderSettings& settings,
               const Decoder& outline);

}  // namespace ingot::llm
