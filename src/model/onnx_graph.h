#pragma once

#include <string_view>

#include "ingot/model.h"
#include "model/onnx_tensor.h"

namespace ingot {

/// Decodes a ModelProto, inlining its local functions. Bytes that are not protobuf throw protozero's
/// exceptions.
Model decode_model(std::string_view message, TensorReader& tensors);

}  // namespace ingot
