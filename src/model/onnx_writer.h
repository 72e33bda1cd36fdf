#pragma once

#include "ingot/model.h"

namespace ingot {

/// `write_onnx`, with the weights in a second file if there are more bytes of them than `most_inline`.
void write_onnx_within(const Model& model, const std::filesystem::path& file, std::int64_t most_inline);

}  // namespace ingot
