#pragma once

#include <string>

#include "ir/builder.h"
#include "lower/context.h"

/// The activations that recurrent networks, fused operators and quantized ones share with the operators of
/// their names.
namespace ingot::lowering {

Value leaky_relu(Builder& b, Value x, double alpha);
Value softplus(Builder& b, Value x);

/// An activation that an attribute names.
struct Activation {
  /// With the default parameters. The name may be in any case.
  explicit Activation(std::string given);

  std::string name;
  /// How many of `alpha` and `beta` it takes.
  int parameters = 0;
  double alpha = 0;
  double beta = 0;

  Value operator()(Builder& b, Value x) const;
  bool operator==(const Activation&) const = default;
};

/// Applies the attribute `activation` of ONNX Runtime's fused operators, if the node has it.
Value with_fused_activation(const Context& c, Value x);

}  // namespace ingot::lowering
