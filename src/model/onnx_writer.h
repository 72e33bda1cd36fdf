#pragma once

#include "ingot/files.h"

namespace ingot {

/// Leaves room for the graph under protobuf's limit of 2 GiB.
constexpr std::int64_t most_inline_bytes = 2'000'000'000;

/// The weights go to a file called `data_name` if there are more bytes of them than `most_inline`.
EncodedOnnx encode_onnx(const Model& model, const std::string& data_name, std::int64_t most_inline);

/// `write_onnx`, with the weights in a second file if there are more bytes of them than `most_inline`.
void write_onnx_within(const Model& model, const std::filesystem::path& file, std::int64_t most_inline);

}  // namespace ingot
