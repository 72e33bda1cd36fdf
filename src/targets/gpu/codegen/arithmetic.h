#pragma once

#include <span>
#include <string>

#include "ingot/tensor.h"
#include "ir/functions.h"

/// C++ expressions over kernels/functions.cuh. A "value" has the type that `value_type` names.
namespace ingot::gpu {

/// The type that kernels compute on: "float" for every float of up to 32 bits, "bool", or an integer.
std::string value_type(DType type);
/// The #include line that converting `type` needs beyond the prelude, if any.
std::string include_for(DType type);

/// The value of a rank-0 tensor, and its element as it is stored.
std::string literal_value(const Tensor& scalar);
std::string literal_element(const Tensor& scalar);

/// `fn` of values of `type`. If `quick`, a 16-bit float may get an approximation that is good for its type.
std::string map_expression(Fn fn, DType type, std::span<const std::string> operands, bool quick);

/// The value that, once encoded as `to`, is op::Cast of `operand`.
std::string cast_expression(DType from, DType to, bool saturate, const std::string& operand);

/// "fn::Sum", and so on.
std::string combine_type(Combine combine);

}  // namespace ingot::gpu
