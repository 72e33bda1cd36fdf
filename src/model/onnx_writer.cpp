// Encodes a Model as ONNX, in protobuf's wire format, after giving each domain one opset. A message cannot
// pass 2 GiB, so a larger model's tensors go to an external data file.
#include "model/onnx_writer.h"

#include <protozero/pbf_writer.hpp>

#include "base/bit_packing.h"
#include "base/check.h"
#include "base/draft.h"
#include "base/files.h"
#include "ingot/quantize.h"
#include "model/graph_order.h"
#include "model/opset_upgrade.h"

namespace ingot {
namespace {

using Writer = protozero::pbf_writer;

/// Shape inference reads small tensors, and cannot read external ones.
constexpr std::int64_t least_external_bytes = 1024;
/// External tensors start on a page, so that a runtime can map them.
constexpr std::int64_t external_alignment = 4096;

/// The oldest version of the file format that has this opset's types, so that old runtimes still read it.
std::int64_t ir_version_for(int opset) {
  constexpr int first_opsets[] = {19, 21, 23, 24, 25, 28};
  std::int64_t version = 8;
  for (const int first : first_opsets) version += opset >= first ? 1 : 0;
  return version;
}

std::int64_t weight_bytes(const ModelGraph& graph) {
  std::int64_t sum = 0;
  for (const auto& initializer : graph.initializers) sum += initializer.second.bytes();
  for (const ModelNode& node : graph.nodes) {
    for (const auto& attribute : node.attributes) {
      if (const auto* tensor = std::get_if<Tensor>(&attribute.second)) sum += tensor->bytes();
    }
    for (const ModelGraph* nested : nested_graphs(node)) sum += weight_bytes(*nested);
  }
  return sum;
}

/// Types narrower than a byte are packed, low bits first.
std::string raw_data(const Tensor& tensor) {
  const Tensor dense = tensor.to_host().dense();
  const int bits = bits_of(dense.dtype());
  if (bits >= 8) return {dense.data_as<char>(), static_cast<std::size_t>(dense.bytes())};
  std::string packed(divide_up(dense.elements() * bits, 8), '\0');
  pack_bits(dense.data(), dense.elements(), bits, packed.data());
  return packed;
}

/// A nested message that is written even when it is empty, which protozero's own are not.
template <class Fill>
void add_small_message(Writer& parent, protozero::pbf_tag_type field, Fill fill) {
  std::string bytes;
  Writer message(bytes);
  fill(message);
  parent.add_message(field, bytes);
}

void write_type(Writer& type, ValueInfo info) {
  if (info.is_optional || info.is_sequence) {
    const protozero::pbf_tag_type field = info.is_optional ? 9 : 4;
    (info.is_optional ? info.is_optional : info.is_sequence) = false;
    Writer container(type, field);
    Writer element(container, 1);
    return write_type(element, std::move(info));
  }
  if (!info.dtype) return;
  Writer tensor(type, 1);
  tensor.add_int32(1, static_cast<int>(*info.dtype));
  if (!info.shape) return;
  add_small_message(tensor, 2, [&](Writer& shape) {
    for (const DeclaredDim& declared : *info.shape) {
      add_small_message(shape, 1, [&](Writer& dim) {
        if (declared.size) return dim.add_int64(1, *declared.size);
        if (!declared.name.empty()) dim.add_string(2, declared.name);
      });
    }
  });
}

void write_value_info(Writer message, const ValueInfo& info) {
  if (!info.unsupported_type.empty())
    fail<UnsupportedError>("'{}' is of the type {}, which Ingot cannot write", info.name,
                           info.unsupported_type);
  message.add_string(1, info.name);
  Writer type(message, 2);
  write_type(type, info);
}

class GraphWriter {
 public:
  /// With an empty `data_file`, every tensor is inline.
  explicit GraphWriter(std::string data_file) : data_file_(std::move(data_file)) {}

  void write_graph(Writer message, const ModelGraph& graph) {
    for (const ModelNode& node : graph.nodes) write_node({message, 1}, node);
    message.add_string(2, graph.name.empty() ? "graph" : graph.name);
    for (const auto& [name, tensor] : graph.initializers) write_tensor({message, 5}, name, tensor);
    for (const ValueInfo& input : graph.inputs) write_value_info({message, 11}, input);
    for (const ValueInfo& output : graph.outputs) write_value_info({message, 12}, output);
  }

  std::string take_external_data() { return std::move(external_data_); }

 private:
  void write_tensor(Writer message, const std::string& name, const Tensor& tensor) {
    if (!tensor.defined())
      fail<UnsupportedError>("'{}' holds strings or complex numbers, which Ingot cannot write", name);
    for (const std::int64_t size : tensor.shape()) message.add_int64(1, size);
    message.add_int32(2, static_cast<int>(tensor.dtype()));
    message.add_string(8, name);
    const std::string data = raw_data(tensor);
    if (data_file_.empty() || std::ssize(data) < least_external_bytes) return message.add_bytes(9, data);
    external_data_.resize(round_up(std::ssize(external_data_), external_alignment));
    const std::pair<const char*, std::string> entries[] = {{"location", data_file_},
                                                           {"offset", to_string(external_data_.size())},
                                                           {"length", to_string(data.size())}};
    for (const auto& [key, value] : entries) {
      Writer entry(message, 13);
      entry.add_string(1, key);
      entry.add_string(2, value);
    }
    message.add_enum(14, 1);
    external_data_ += data;
  }

  void write_node(Writer message, const ModelNode& node) {
    for (const std::string& input : node.inputs) message.add_string(1, input);
    for (const std::string& output : node.outputs) message.add_string(2, output);
    // The nodes of an inlined function may share a name, which ONNX Runtime refuses.
    if (const int earlier = node_names_[node.name]++; !node.name.empty())
      message.add_string(3, earlier == 0 ? node.name : text("{}#{}", node.name, earlier));
    message.add_string(4, node.op_type);
    for (const auto& [name, value] : node.attributes) write_attribute({message, 5}, name, value);
    if (!node.domain.empty()) message.add_string(7, node.domain);
  }

  void write_attribute(Writer message, const std::string& name, const Attribute& value) {
    // ONNX's number for each alternative of Attribute.
    constexpr int kinds[] = {2, 1, 3, 4, 5, 13, 7, 6, 8};
    static_assert(std::size(kinds) == std::variant_size_v<Attribute>);
    message.add_string(1, name);
    std::visit(
        Overloaded{
            [&](float number) { message.add_float(2, number); },
            [&](std::int64_t number) { message.add_int64(3, number); },
            [&](const std::string& bytes) { message.add_bytes(4, bytes); },
            [&](const Tensor& tensor) { write_tensor({message, 5}, name, tensor); },
            [&](const std::shared_ptr<const ModelGraph>& graph) { write_graph({message, 6}, *graph); },
            [&](const std::vector<float>& list) { message.add_packed_float(7, list.begin(), list.end()); },
            [&](const std::vector<std::int64_t>& list) {
              message.add_packed_int64(8, list.begin(), list.end());
            },
            [&](const std::vector<std::string>& list) {
              for (const std::string& bytes : list) message.add_bytes(9, bytes);
            },
            [&](const ValueInfo& info) {
              add_small_message(message, 14, [&](Writer& type) { write_type(type, info); });
            }},
        value);
    message.add_enum(20, kinds[value.index()]);
  }

  std::string data_file_;
  std::string external_data_;
  std::map<std::string, int> node_names_;
};

}  // namespace

EncodedOnnx encode_onnx(const Model& model, const std::string& data_name, std::int64_t most_inline) {
  Model uniform = with_uniform_opsets(model);
  const bool is_split = weight_bytes(uniform.graph) > most_inline;
  GraphWriter graphs(is_split ? data_name : "");
  std::string bytes;
  Writer message(bytes);
  message.add_int64(1, ir_version_for(uniform.opsets.try_emplace("", 1).first->second));
  message.add_string(2, "ingot");
  graphs.write_graph({message, 7}, uniform.graph);
  for (const auto& [domain, version] : uniform.opsets) {
    Writer opset(message, 8);
    opset.add_string(1, domain);
    opset.add_int64(2, version);
  }
  return {std::move(bytes), is_split ? std::optional(graphs.take_external_data()) : std::nullopt};
}

EncodedOnnx encode_onnx(const Model& model, const std::string& data_name) {
  return encode_onnx(model, data_name, most_inline_bytes);
}

std::filesystem::path data_file_for(const std::filesystem::path& file) {
  return destination_of(file).string() + ".data";
}

void write_onnx_within(const Model& model, const std::filesystem::path& file, std::int64_t most_inline) {
  const std::filesystem::path data_file = data_file_for(file);
  const EncodedOnnx encoded = encode_onnx(model, data_file.filename(), most_inline);
  if (!encoded.data) return write_file(file, encoded.model);
  std::error_code absent;
  const std::filesystem::path beside_link = file.parent_path() / data_file.filename();
  if (std::filesystem::exists(beside_link, absent) &&
      !std::filesystem::equivalent(beside_link, data_file, absent)) {
    fail<FileError>("cannot write '{}': it is a link, and '{}' would be read in place of its weights, '{}'",
                    file, beside_link, data_file);
  }
  // Both are written before either shows, so that a failure does not leave the old graph with new weights.
  Draft graph(file, encoded.model);
  Draft(data_file, *encoded.data, file).publish();
  graph.publish();
}

void write_onnx(const Model& model, const std::filesystem::path& file) {
  write_onnx_within(model, file, most_inline_bytes);
}

}  // namespace ingot
