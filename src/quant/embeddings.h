#pragma once

#include "ingot/model.h"
#include "ingot/options.h"

namespace ingot::quant {

/// Rounds the float32 embedding tables to values of float16, where that is plainly harmless. They keep their
/// names and type.
void round_embeddings(Model& model, const Options& options);

}  // namespace ingot::quant
