#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "ingot/model.h"

/// Files, as Ingot reads and writes them. A failure is a FileError that names the file, or a ModelError.
namespace ingot {

/// Readers refuse more. Far beyond any real model's, and small enough that work quadratic in the rank does
/// not matter.
constexpr int most_axes = 64;

/// Only from a regular file.
std::string read_file(const std::filesystem::path& path);
/// The same as a read-only vector of uint8, which takes no memory of its own. The file must not shrink
/// meanwhile.
Tensor map_file(const std::filesystem::path& path);
/// By rename, so that a reader sees the old file or the new one, whole. A pipe or a device is written
/// straight to.
void write_file(const std::filesystem::path& path, std::string_view contents);
/// The file that `write_file` would replace: `path`, or the end of its symbolic links. It need not exist.
std::filesystem::path destination_of(const std::filesystem::path& path);

/// As `read_onnx`, but a model that is meant for the CPU never has all its weights in memory.
Model read_onnx_for(const std::filesystem::path& file, const std::string& target);

struct EncodedOnnx {
  std::string model;
  /// The weights, if they would take the model past protobuf's limit.
  std::optional<std::string> data;
};

/// What `write_onnx` writes. The model calls its external data `data_name`.
EncodedOnnx encode_onnx(const Model& model, const std::string& data_name);
/// Where `write_onnx` puts that data.
std::filesystem::path data_file_for(const std::filesystem::path& file);

struct NamedTensor {
  std::string name;
  /// Undefined for a type that Ingot lacks.
  Tensor tensor;
};

/// Reads a file that holds one TensorProto, as ONNX's test data does. The file of its external data, if it
/// has one, is added to `data_files`.
NamedTensor read_tensor_file(const std::filesystem::path& file,
                             std::vector<std::filesystem::path>* data_files = nullptr);

}  // namespace ingot
