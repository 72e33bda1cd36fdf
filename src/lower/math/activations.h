#pragma once

#include "ir/builder.h"

/// The activations that recurrent networks and quantized operators share with the operators of their names.
namespace ingot::lowering {

Value leaky_relu(Builder& b, Value x, double alpha);
Value thresholded_relu(Builder& b, Value x, double alpha);
Value hard_sigmoid(Builder& b, Value x, double alpha, double beta);
Value elu(Builder& b, Value x, double alpha);
Value softsign(Builder& b, Value x);
Value softplus(Builder& b, Value x);

}  // namespace ingot::lowering
