#pragma once

#include "quant/job.h"

namespace ingot::quant {

/// Turns the weights that a model computes from constants into initializers, and folds each batch norm into
/// the convolution before it.
void fold_weights(Model& model, const Job& job);

/// Folds a constant Mul or Add over the last axis into the layer norm that only it reads.
void fold_into_layer_norms(Model& model, const Names& exposed);

}  // namespace ingot::quant
