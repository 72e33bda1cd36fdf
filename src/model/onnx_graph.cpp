// Decodes ONNX's graphs straight from protobuf's wire format, with no generated classes and no copy of the
// message. Local functions are inlined as they are met: the body is decoded again for each call, with its
// names prefixed and its attribute references bound. Inlining can grow a small file exponentially, so the
// nodes are counted, with each function's count memoised, before any is made.
#include "model/onnx_graph.h"

#include <algorithm>
#include <tuple>
#include <unordered_map>

#include "base/check.h"
#include "model/graph_order.h"
#include "model/wire.h"

namespace ingot {
namespace {

using wire::bytes;
using wire::varint;
using Attributes = std::map<std::string, Attribute>;
using Opsets = std::map<std::string, int>;

/// Subgraphs and calls are read, and later lowered, by recursion.
constexpr int deepest_nesting = 64;
/// Counted after inlining: functions that each call the next twice would expand without bound.
constexpr std::int64_t most_nodes = 2'000'000;
constexpr std::int64_t newest_ir_version = 14;

std::string canonical_domain(std::string domain) { return domain == "ai.onnx" ? "" : std::move(domain); }

void read_opset(std::string_view message, Opsets& opsets) {
  std::string domain;
  int version = 0;
  for (wire::Reader reader = wire::open(message); reader.next();) {
    switch (reader.tag_and_type()) {
      case bytes(1): domain = reader.get_string(); break;
      case varint(2): version = reader.get_int32(); break;
      default: reader.skip();
    }
  }
  opsets[canonical_domain(domain)] = version;
}

DeclaredDim read_dim(std::string_view message) {
  DeclaredDim dim;
  for (wire::Reader reader = wire::open(message); reader.next();) {
    switch (reader.tag_and_type()) {
      case varint(1): dim.size = reader.get_int64(); break;
      case bytes(2): dim.name = reader.get_string(); break;
      default: reader.skip();
    }
  }
  // Exporters write an unknown size in these ways too, and two of them need not be equal.
  if (dim.size.value_or(0) < 0) dim.size.reset();
  if (dim.name == "?" || dim.name == "None") dim.name.clear();
  return dim;
}

std::string name_of_foreign_type(std::int64_t code) {
  return code == 8    ? "string"
         : code == 14 ? "complex64"
         : code == 15 ? "complex128"
                      : text("number {}", code);
}

void read_tensor_type(std::string_view message, ValueInfo& info) {
  for (wire::Reader reader = wire::open(message); reader.next();) {
    if (reader.tag_and_type() == varint(1)) {
      const std::int64_t code = reader.get_int64();
      info.dtype = dtype_from_onnx(code);
      if (!info.dtype && code != 0) info.unsupported_type = name_of_foreign_type(code);
    } else if (reader.tag_and_type() == bytes(2)) {
      info.shape.emplace();
      for (wire::Reader dims = reader.get_message();
           dims.next(1, protozero::pbf_wire_type::length_delimited);) {
        info.shape->push_back(read_dim(wire::view(dims)));
      }
      if (std::ssize(*info.shape) > most_axes) {
        fail<ModelError>("'{}' has {} axes, and the limit is {}", info.name, info.shape->size(), most_axes);
      }
    } else {
      reader.skip();
    }
  }
}

void read_type(std::string_view message, ValueInfo& info) {
  const auto read_element = [&](wire::Reader container, bool& kind) {
    if (info.is_sequence || kind) {
      info.unsupported_type = "nested sequence or optional";
    } else if (kind = true; container.next(1, protozero::pbf_wire_type::length_delimited)) {
      read_type(wire::view(container), info);
    }
  };
  for (wire::Reader reader = wire::open(message); reader.next();) {
    switch (reader.tag_and_type()) {
      case bytes(1): read_tensor_type(wire::view(reader), info); continue;
      case bytes(4): read_element(reader.get_message(), info.is_sequence); continue;
      case bytes(9): read_element(reader.get_message(), info.is_optional); continue;
      case bytes(5): info.unsupported_type = "map"; break;
      case bytes(7): info.unsupported_type = "opaque"; break;
      case bytes(8): info.unsupported_type = "sparse tensor"; break;
      default: break;
    }
    reader.skip();
  }
}

ValueInfo read_value_info(std::string_view message) {
  ValueInfo info;
  for (wire::Reader reader = wire::open(message); reader.next();) {
    switch (reader.tag_and_type()) {
      case bytes(1): info.name = reader.get_string(); break;
      case bytes(2): read_type(wire::view(reader), info); break;
      default: reader.skip();
    }
  }
  return info;
}

/// A local function. Its body stays encoded, and is decoded afresh for each call.
struct Function {
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
  std::vector<std::string_view> defaults;
  std::vector<std::string_view> nodes;
  Opsets opsets;
  /// The nodes that one call expands to, once they have been counted.
  std::optional<std::int64_t> size;
  bool is_being_inlined = false;
};

/// What the names and attribute references in a function's body mean in one call of it.
struct Call {
  std::string label;
  /// Makes the body's own names unique in the model.
  std::string prefix;
  std::unordered_map<std::string, std::string> arguments;
  Attributes attributes;
  Opsets opsets;

  std::string rename(const std::string& name) const {
    const auto argument = arguments.find(name);
    return argument != arguments.end() ? argument->second : name.empty() ? name : prefix + name;
  }
};

class GraphReader {
 public:
  explicit GraphReader(TensorReader& tensors) : tensors_(tensors) {}

  void add_function(std::string_view message) {
    Function function;
    Key key;
    for (wire::Reader reader = wire::open(message); reader.next();) {
      switch (reader.tag_and_type()) {
        case bytes(1): std::get<1>(key) = reader.get_string(); break;
        case bytes(4): function.inputs.push_back(reader.get_string()); break;
        case bytes(5): function.outputs.push_back(reader.get_string()); break;
        case bytes(7): function.nodes.push_back(wire::view(reader)); break;
        case bytes(9): read_opset(wire::view(reader), function.opsets); break;
        case bytes(10): std::get<0>(key) = canonical_domain(reader.get_string()); break;
        case bytes(11): function.defaults.push_back(wire::view(reader)); break;
        case bytes(13): std::get<2>(key) = reader.get_string(); break;
        default: reader.skip();
      }
    }
    functions_[key] = std::move(function);
  }

  /// Counts without expanding anything, so that a small file cannot take long to refuse.
  void check_size(std::string_view graph) { check_count(count_graph(graph, 0)); }

  /// A graph that is passed to a function is read once, but counts wherever the function uses it.
  std::int64_t checked_size(const ModelGraph& graph) const {
    std::int64_t count = std::ssize(graph.nodes);
    for (const ModelNode& node : graph.nodes) {
      for (const ModelGraph* body : nested_graphs(node)) count += sizes_.at(body);
    }
    check_count(count);
    return count;
  }

  ModelGraph read_graph(std::string_view message, const Call& call, int depth) {
    ModelGraph graph;
    const auto add_initializer = [&](NamedTensor named) {
      graph.initializers[call.rename(named.name)] = std::move(named.tensor);
    };
    const auto renamed = [&](ValueInfo info) {
      info.name = call.rename(info.name);
      return info;
    };
    for (wire::Reader reader = wire::open(message); reader.next();) {
      switch (reader.tag_and_type()) {
        case bytes(1): read_node(wire::view(reader), call, depth, graph.nodes); break;
        case bytes(2): graph.name = reader.get_string(); break;
        case bytes(5): add_initializer(tensors_.read_initializer(wire::view(reader))); break;
        case bytes(11): graph.inputs.push_back(renamed(read_value_info(wire::view(reader)))); break;
        case bytes(12): graph.outputs.push_back(renamed(read_value_info(wire::view(reader)))); break;
        case bytes(15): add_initializer(tensors_.read_sparse(wire::view(reader))); break;
        default: reader.skip();
      }
    }
    std::erase_if(graph.inputs,
                  [&](const ValueInfo& input) { return graph.initializers.contains(input.name); });
    sort_nodes(graph);
    return graph;
  }

 private:
  /// Domain, name and overload.
  using Key = std::tuple<std::string, std::string, std::string>;

  void check_count(std::int64_t nodes) const {
    if (nodes <= most_nodes) return;
    fail<ModelError>("{} more than {} nodes", functions_.empty() ? "it has" : "its local functions expand to",
                     most_nodes);
  }

  std::shared_ptr<const ModelGraph> read_body(std::string_view message, const Call& call, int depth) {
    auto body = std::make_shared<const ModelGraph>(read_graph(message, call, depth));
    sizes_[body.get()] = checked_size(*body);
    return body;
  }

  std::int64_t count_graph(std::string_view message, int depth) {
    std::int64_t count = 0;
    for (wire::Reader reader = wire::open(message);
         reader.next(1, protozero::pbf_wire_type::length_delimited);)
      count += count_node(wire::view(reader), depth);
    return count;
  }

  std::int64_t count_attribute(std::string_view message, int depth) {
    std::int64_t count = 0;
    for (wire::Reader reader = wire::open(message);
         reader.next(6, protozero::pbf_wire_type::length_delimited);)
      count += count_graph(wire::view(reader), depth + 1);
    return count;
  }

  /// Stops just past the limit. Nesting that is too deep, or circular, is left for reading to refuse.
  std::int64_t count_node(std::string_view message, int depth) {
    if (depth > deepest_nesting) return 0;
    std::int64_t count = 1;
    Key key;
    for (wire::Reader reader = wire::open(message); reader.next();) {
      switch (reader.tag_and_type()) {
        case bytes(4): std::get<1>(key) = reader.get_string(); break;
        case bytes(5): count += count_attribute(wire::view(reader), depth); break;
        case bytes(7): std::get<0>(key) = canonical_domain(reader.get_string()); break;
        case bytes(8): std::get<2>(key) = reader.get_string(); break;
        default: reader.skip();
      }
    }
    if (const auto function = functions_.find(key); function != functions_.end())
      count += count_call(function->second, depth + 1);
    return std::min(count, most_nodes + 1);
  }

  std::int64_t count_call(Function& function, int depth) {
    if (function.size) return *function.size;
    function.size = 0;
    std::int64_t count = 0;
    for (const std::string_view message : function.defaults) count += count_attribute(message, depth);
    for (const std::string_view message : function.nodes) count += count_node(message, depth);
    function.size = count;
    return count;
  }

  void read_node(std::string_view message, const Call& call, int depth, std::vector<ModelNode>& nodes) {
    if (depth > deepest_nesting) {
      fail<ModelError>("subgraphs and function calls nest more than {} deep", deepest_nesting);
    }
    ModelNode node;
    std::string overload;
    for (wire::Reader reader = wire::open(message); reader.next();) {
      switch (reader.tag_and_type()) {
        case bytes(1): node.inputs.push_back(call.rename(reader.get_string())); break;
        case bytes(2): node.outputs.push_back(call.rename(reader.get_string())); break;
        case bytes(3): node.name = reader.get_string(); break;
        case bytes(4): node.op_type = reader.get_string(); break;
        case bytes(5): read_attribute(wire::view(reader), call, depth, node.attributes); break;
        case bytes(7): node.domain = canonical_domain(reader.get_string()); break;
        case bytes(8): overload = reader.get_string(); break;
        default: reader.skip();
      }
    }
    if (!call.label.empty()) node.name = call.label + "/" + (node.name.empty() ? node.op_type : node.name);
    if (const auto opset = call.opsets.find(node.domain); opset != call.opsets.end())
      node.opset = opset->second;

    const auto function = functions_.find({node.domain, node.op_type, overload});
    if (function == functions_.end()) {
      nodes.push_back(std::move(node));
    } else {
      inline_call(node, function->second, depth + 1, nodes);
    }
  }

  void inline_call(const ModelNode& node, Function& function, int depth, std::vector<ModelNode>& nodes) {
    if (function.is_being_inlined) fail<ModelError>("the local function '{}' calls itself", node.op_type);
    if (node.inputs.size() > function.inputs.size() || node.outputs.size() > function.outputs.size()) {
      fail<ModelError>("node '{}' has {} inputs and {} outputs, but the local function '{}' has {} and {}",
                       label_of(node), node.inputs.size(), node.outputs.size(), node.op_type,
                       function.inputs.size(), function.outputs.size());
    }
    function.is_being_inlined = true;
    Call call{
        .label = label_of(node), .prefix = text("{}#{}/", node.op_type, ++calls_), .opsets = function.opsets};
    Attributes defaults;
    for (const std::string_view message : function.defaults) read_attribute(message, call, depth, defaults);
    call.attributes = node.attributes;
    call.attributes.merge(defaults);

    for (std::size_t i = 0; i < function.inputs.size(); ++i) {
      call.arguments[function.inputs[i]] = i < node.inputs.size() ? node.inputs[i] : "";
    }
    for (std::size_t i = 0; i < node.outputs.size(); ++i) {
      if (node.outputs[i].empty()) continue;
      // An output that is also an input, or another output, already has its name.
      if (const auto [named, is_new] = call.arguments.emplace(function.outputs[i], node.outputs[i]);
          !is_new) {
        nodes.push_back({.name = call.label,
                         .op_type = "Identity",
                         .inputs = {named->second},
                         .outputs = {node.outputs[i]},
                         .opset = 1});
      }
    }
    for (const std::string_view message : function.nodes) read_node(message, call, depth, nodes);
    function.is_being_inlined = false;
  }

  /// The value of an attribute whose field is left out, as writers do with zeros and empty lists.
  static std::optional<Attribute> default_of_kind(std::int64_t kind) {
    switch (kind) {
      case 1: return 0.0F;
      case 2: return std::int64_t{0};
      case 3: return std::string();
      case 6: return std::vector<float>();
      case 7: return std::vector<std::int64_t>();
      case 8: return std::vector<std::string>();
      default: return std::nullopt;
    }
  }

  void read_attribute(std::string_view message, const Call& call, int depth, Attributes& attributes) {
    std::string name;
    std::string reference;
    std::int64_t kind = 0;
    std::optional<Attribute> value;
    std::vector<float> floats;
    std::vector<std::int64_t> integers;
    std::vector<std::string> strings;
    for (wire::Reader reader = wire::open(message); reader.next();) {
      switch (reader.tag_and_type()) {
        case bytes(1): name = reader.get_string(); break;
        case wire::fixed32(2): value = reader.get_float(); break;
        case varint(3): value = reader.get_int64(); break;
        case bytes(4): value = reader.get_string(); break;
        case bytes(5): value = tensors_.read(wire::view(reader)).tensor; break;
        case bytes(6): value = read_body(wire::view(reader), call, depth + 1); break;
        case wire::fixed32(7):
        case bytes(7): wire::append(reader, floats); break;
        case varint(8):
        case bytes(8): wire::append(reader, integers); break;
        case bytes(9): strings.push_back(reader.get_string()); break;
        case bytes(14): read_type(wire::view(reader), std::get<ValueInfo>(value.emplace(ValueInfo()))); break;
        case varint(20): kind = reader.get_int64(); break;
        case bytes(21): reference = reader.get_string(); break;
        case bytes(22): value = tensors_.read_sparse(wire::view(reader)).tensor; break;
        default: reader.skip();
      }
    }
    if (!reference.empty()) {
      const auto given = call.attributes.find(reference);
      if (given != call.attributes.end()) attributes[name] = given->second;
      return;
    }
    if (!floats.empty()) value = std::move(floats);
    if (!integers.empty()) value = std::move(integers);
    if (!strings.empty()) value = std::move(strings);
    if (!value) value = default_of_kind(kind);
    if (value) attributes[name] = std::move(*value);
  }

  TensorReader& tensors_;
  std::map<Key, Function> functions_;
  std::map<const ModelGraph*, std::int64_t> sizes_;
  std::int64_t calls_ = 0;
};

}  // namespace

Model decode_model(std::string_view message, TensorReader& tensors) {
  Model model;
  GraphReader graphs(tensors);
  std::optional<std::string_view> graph;
  std::int64_t ir_version = 0;
  for (wire::Reader reader = wire::open(message); reader.next();) {
    switch (reader.tag_and_type()) {
      case varint(1): ir_version = reader.get_int64(); break;
      case bytes(7): graph = wire::view(reader); break;
      case bytes(8): read_opset(wire::view(reader), model.opsets); break;
      case bytes(25): graphs.add_function(wire::view(reader)); break;
      default: reader.skip();
    }
  }
  if (!graph) fail<ModelError>("it holds no graph, so it is truncated or is not an ONNX model");
  if (ir_version < 3 || ir_version > newest_ir_version) {
    fail<UnsupportedError>("its IR version is {}, and Ingot reads 3 to {}", ir_version, newest_ir_version);
  }
  if (model.opsets.empty()) fail<ModelError>("it imports no opset, so it may be truncated");
  graphs.check_size(*graph);
  model.graph = graphs.read_graph(*graph, Call(), 0);
  graphs.checked_size(model.graph);
  return model;
}

}  // namespace ingot
