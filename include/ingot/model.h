#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "ingot/tensor.h"

namespace ingot {

/// One axis of a declared shape: a fixed size, a named symbol, or neither.
struct DeclaredDim {
  std::optional<std::int64_t> size;
  std::string name;
};

/// What a graph declares about one of its inputs or outputs. For a sequence, the type and shape are its
/// elements'.
struct ValueInfo {
  std::string name;
  std::optional<DType> dtype;
  std::optional<std::vector<DeclaredDim>> shape;
  bool is_sequence = false;
  bool is_optional = false;
  /// Names the declared type if Ingot lacks it: "string", "map".
  std::string unsupported_type;
};

struct ModelGraph;

using Attribute =
    std::variant<std::int64_t, float, std::string, Tensor, std::shared_ptr<const ModelGraph>, ValueInfo,
                 std::vector<std::int64_t>, std::vector<float>, std::vector<std::string>>;

/// An operator with ONNX's name and meaning. An empty input or output name marks one that is left out.
struct ModelNode {
  std::string name;
  std::string domain;
  std::string op_type;
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
  std::map<std::string, Attribute> attributes;
  /// Overrides the model's opset for a node that came from a local function.
  std::optional<int> opset;
};

struct ModelGraph {
  std::string name;
  /// The values that a request must supply: none of them has an initializer.
  std::vector<ValueInfo> inputs;
  std::vector<ValueInfo> outputs;
  /// In an order where each value is defined before it is used.
  std::vector<ModelNode> nodes;
  /// A tensor of a type that Ingot lacks is undefined, here and as an attribute.
  std::map<std::string, Tensor> initializers;
};

/// What every front end builds. It holds its own weights, and has no local functions left.
struct Model {
  ModelGraph graph;
  /// The version of each operator domain; the default domain is "".
  std::map<std::string, int> opsets;
  /// Where the model came from, for error messages.
  std::string source;
  /// The files that its external data was read from.
  std::vector<std::filesystem::path> data_files;
};

Model read_onnx(const std::filesystem::path& file);
/// External data is looked for in `data_folder`.
Model parse_onnx(std::span<const std::byte> bytes, const std::filesystem::path& data_folder = {});

}  // namespace ingot
