#pragma once

#include "ingot/model.h"

namespace ingot {

/// Leaves room for the graph under protobuf's limit of 2 GiB.
constexpr std::int64_t most_inline_bytes = 2'000'000'000;

struct EncodedOnnx {
  std::string model;
  std::optional<std::string> data;
};

/// The weights go to a file called `data_name` if there are more bytes of them than `most_inline`.
EncodedOnnx encode_onnx(const Model& model, const std::string& data_name,
                        std::int64_t most_inline = most_inline_bytes);

/// Where `write_onnx` puts the weights of a large model: beside the file that `file` leads to.
std::filesystem::path data_file_for(const std::filesystem::path& file);

/// `write_onnx`, with the weights in a second file if there are more bytes of them than `most_inline`.
void write_onnx_within(const Model& model, const std::filesystem::path& file, std::int64_t most_inline);

}  // namespace ingot
