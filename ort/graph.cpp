#include "graph.h"

#include <fmt/core.h>

#include <algorithm>
#include <set>

namespace ingot::ort {
namespace {

using Values = std::vector<const OrtValueInfo*>;

Values present(Values values) {
  std::erase(values, nullptr);
  return values;
}

std::vector<std::string> names_of(const Values& values) {
  std::vector<std::string> names;
  for (const OrtValueInfo* value : values) names.push_back(value != nullptr ? name_of(value) : "");
  return names;
}

/// ONNX Runtime numbers the newest types differently from ONNX.
std::optional<DType> dtype_of(ONNXTensorElementDataType code) {
  constexpr DType newest[] = {DType::u2, DType::i2, DType::f8e8m0};
  const int place = code - ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT2;
  if (place < 0) return dtype_from_onnx(code);
  return place < std::ssize(newest) ? std::optional(newest[place]) : std::nullopt;
}

void describe_type(const OrtTypeInfo* type, ValueInfo& info) {
  const ONNXType kind =
      type != nullptr ? get<ONNXType>(api->GetOnnxTypeFromTypeInfo, type) : ONNX_TYPE_UNKNOWN;
  if (kind == ONNX_TYPE_TENSOR) {
    const auto* tensor = get<const OrtTensorTypeAndShapeInfo*>(api->CastTypeInfoToTensorInfo, type);
    const auto code = get<ONNXTensorElementDataType>(api->GetTensorElementType, tensor);
    info.dtype = dtype_of(code);
    if (!info.dtype) info.unsupported_type = fmt::format("number {}", static_cast<int>(code));
    if (!api->TensorTypeAndShape_HasShape(tensor)) return;
    const auto sizes = get_list(api->GetDimensionsCount, api->GetDimensions, tensor);
    const auto symbols = get_list(api->GetDimensionsCount, api->GetSymbolicDimensions, tensor);
    info.shape.emplace();
    for (std::size_t axis = 0; axis < sizes.size(); ++axis)
      info.shape->push_back(sizes[axis] >= 0 ? DeclaredDim{sizes[axis]} : DeclaredDim{.name = symbols[axis]});
  } else if (kind == ONNX_TYPE_SEQUENCE) {
    const auto* sequence = get<const OrtSequenceTypeInfo*>(api->CastTypeInfoToSequenceTypeInfo, type);
    const Owned<OrtTypeInfo> item(get<OrtTypeInfo*>(api->GetSequenceElementType, sequence),
                                  api->ReleaseTypeInfo);
    info.is_sequence = true;
    describe_type(item.get(), info);
  } else if (kind == ONNX_TYPE_OPTIONAL) {
    const auto* optional = get<const OrtOptionalTypeInfo*>(api->CastTypeInfoToOptionalTypeInfo, type);
    const Owned<OrtTypeInfo> item(get<OrtTypeInfo*>(api->GetOptionalContainedTypeInfo, optional),
                                  api->ReleaseTypeInfo);
    info.is_optional = true;
    describe_type(item.get(), info);
  } else if (kind != ONNX_TYPE_UNKNOWN) {
    info.unsupported_type = "map or sparse tensor";
  }
}

Tensor copy_of(const OrtValue* value) {
  return ort::copy_of(value, get<const void*>(api->GetTensorData, value));
}

template <class Item>
std::vector<Item> read_items(const OrtOpAttr* attribute, OrtOpAttrType type) {
  std::size_t bytes = 0;
  api->ReleaseStatus(api->ReadOpAttr(attribute, type, nullptr, 0, &bytes));  // It fails, but gives the size.
  std::vector<Item> items(bytes / sizeof(Item));
  if (bytes > 0) check(api->ReadOpAttr(attribute, type, items.data(), bytes, &bytes));
  return items;
}

std::optional<Attribute> read_attribute(const OrtOpAttr* attribute) {
  OrtOpAttrType type = ORT_OP_ATTR_UNDEFINED;
  if (OrtStatus* status = api->OpAttr_GetType(attribute, &type)) {
    api->ReleaseStatus(status);
    throw UnsupportedError("ONNX Runtime does not show an attribute of this kind");
  }
  switch (type) {
    case ORT_OP_ATTR_INT: return read_items<std::int64_t>(attribute, type).at(0);
    case ORT_OP_ATTR_INTS: return read_items<std::int64_t>(attribute, type);
    case ORT_OP_ATTR_FLOAT: return read_items<float>(attribute, type).at(0);
    case ORT_OP_ATTR_FLOATS: return read_items<float>(attribute, type);
    case ORT_OP_ATTR_STRING: {
      const std::vector<char> letters = read_items<char>(attribute, type);
      return std::string(letters.begin(), letters.end());
    }
    case ORT_OP_ATTR_STRINGS: {
      const std::vector<char> letters = read_items<char>(attribute, type);
      std::vector<std::string> words;
      for (std::size_t at = 0; at < letters.size(); at += words.back().size() + 1)
        words.emplace_back(&letters[at]);
      return words;
    }
    case ORT_OP_ATTR_TENSOR: {
      const Owned<OrtValue> value(get<OrtValue*>(api->OpAttr_GetTensorAttributeAsOrtValue, attribute),
                                  api->ReleaseValue);
      return copy_of(value.get());
    }
    default: return std::nullopt;
  }
}

/// Adds the weight, unless the graph has it. A nested graph may also read those of the graphs around it.
void add_weight(ModelGraph& graph, const OrtValueInfo* value) {
  if (const std::string name = name_of(value); !graph.initializers.contains(name))
    graph.initializers[name] = copy_of(get<const OrtValue*>(api->ValueInfo_GetInitializerValue, value));
}

ModelGraph read_nested(const OrtGraph* source) {
  ModelGraph graph;
  for (const OrtValueInfo* value :
       get_list(api->Graph_GetNumInitializers, api->Graph_GetInitializers, source))
    add_weight(graph, value);
  for (const OrtValueInfo* value : get_list(api->Graph_GetNumInputs, api->Graph_GetInputs, source)) {
    if (!graph.initializers.contains(name_of(value))) graph.inputs.push_back(describe(value));
  }
  for (const OrtValueInfo* value : get_list(api->Graph_GetNumOutputs, api->Graph_GetOutputs, source))
    graph.outputs.push_back(describe(value));
  for (const OrtNode* node : nodes_of(source)) graph.nodes.push_back(read_node(node));
  return graph;
}

std::map<std::string, int> opsets_of(const OrtGraph* graph) {
  const auto count = get<std::size_t>(api->Graph_GetNumOperatorSets, graph);
  std::vector<const char*> domains(count);
  std::vector<std::int64_t> versions(count);
  check(api->Graph_GetOperatorSets(graph, domains.data(), versions.data(), count));
  std::map<std::string, int> opsets;
  for (std::size_t i = 0; i < count; ++i) opsets[domains[i]] = static_cast<int>(versions[i]);
  return opsets;
}

}  // namespace

std::vector<const OrtNode*> nodes_of(const OrtGraph* graph) {
  return get_list(api->Graph_GetNumNodes, api->Graph_GetNodes, graph);
}

Values values_read(const OrtNode* node) {
  Values values = get_list(api->Node_GetNumInputs, api->Node_GetInputs, node);
  for (const OrtValueInfo* value :
       get_list(api->Node_GetNumImplicitInputs, api->Node_GetImplicitInputs, node))
    values.push_back(value);
  return present(std::move(values));
}

Values values_made(const OrtNode* node) {
  return present(get_list(api->Node_GetNumOutputs, api->Node_GetOutputs, node));
}

std::vector<std::pair<std::string, const OrtGraph*>> graphs_within(const OrtNode* node) {
  const auto count = get<std::size_t>(api->Node_GetNumSubgraphs, node);
  std::vector<const OrtGraph*> graphs(count);
  std::vector<const char*> names(count);
  if (count > 0) check(api->Node_GetSubgraphs(node, graphs.data(), count, names.data()));
  std::vector<std::pair<std::string, const OrtGraph*>> result;
  for (std::size_t i = 0; i < count; ++i) result.emplace_back(names[i], graphs[i]);
  return result;
}

std::map<std::string, const OrtValueInfo*> constants_read(const OrtGraph* graph) {
  std::map<std::string, const OrtValueInfo*> constants;
  for (const OrtNode* node : nodes_of(graph)) {
    for (const OrtValueInfo* value : values_read(node)) {
      if (is_constant(value)) constants[name_of(value)] = value;
    }
  }
  return constants;
}

std::set<std::string> weights_within(const OrtGraph* graph) {
  std::set<std::string> names;
  for (const OrtValueInfo* value : get_list(api->Graph_GetNumInitializers, api->Graph_GetInitializers, graph))
    names.insert(name_of(value));
  for (const OrtNode* node : nodes_of(graph)) {
    for (const auto& [name, nested] : graphs_within(node)) names.merge(weights_within(nested));
  }
  return names;
}

std::string name_of(const OrtValueInfo* value) { return get<const char*>(api->GetValueInfoName, value); }

bool is_constant(const OrtValueInfo* value) { return get<bool>(api->ValueInfo_IsConstantInitializer, value); }

ValueInfo describe(const OrtValueInfo* value) {
  ValueInfo info = {.name = name_of(value)};
  const OrtTypeInfo* type = nullptr;
  api->ReleaseStatus(api->GetValueInfoTypeInfo(value, &type));  // It fails for a value with no type.
  describe_type(type, info);
  return info;
}

Tensor view_of(const OrtValue* value, const std::shared_ptr<Device>& device) {
  static const auto no_owner = std::make_shared<char>();
  ONNXTensorElementDataType code = ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED;
  const std::int64_t* sizes = nullptr;
  std::size_t rank = 0;
  check(api->GetTensorElementTypeAndShapeDataReference(value, &code, &sizes, &rank));
  const std::optional<DType> dtype = dtype_of(code);
  if (!dtype) throw UnsupportedError("a tensor holds strings or complex numbers");
  void* data = const_cast<void*>(get<const void*>(api->GetTensorData, value));
  return {*dtype,   Extents(sizes, sizes + rank),           {},    data,
          no_owner, device ? Memory::device : Memory::host, device};
}

Tensor copy_of(const OrtValue* value, const void* data) {
  const Tensor form = view_of(value, nullptr);
  const Tensor result = Tensor::empty(form.dtype(), form.shape());
  const auto* packed = static_cast<const std::uint8_t*>(data);
  auto* bytes = result.data_as<std::uint8_t>();
  const int bits = bits_of(form.dtype());
  if (bits >= 8 || form.dtype() == DType::boolean) {
    std::copy_n(packed, result.bytes(), bytes);
    return result;
  }
  // ONNX Runtime packs elements narrower than a byte, and Ingot does not.
  if (8 % bits != 0)
    throw UnsupportedError(
        fmt::format("ONNX Runtime's weights of type {} cannot be read", to_string(form.dtype())));
  for (std::int64_t i = 0, count = result.elements(); i < count; ++i)
    bytes[i] = packed[i * bits / 8] >> (i * bits % 8) & ((1 << bits) - 1);
  return result;
}

ModelNode read_node(const OrtNode* source) {
  ModelNode node = {.name = get<const char*>(api->Node_GetName, source),
                    .domain = get<const char*>(api->Node_GetDomain, source),
                    .op_type = get<const char*>(api->Node_GetOperatorType, source),
                    .inputs = names_of(get_list(api->Node_GetNumInputs, api->Node_GetInputs, source)),
                    .outputs = names_of(get_list(api->Node_GetNumOutputs, api->Node_GetOutputs, source))};
  for (const OrtOpAttr* attribute : get_list(api->Node_GetNumAttributes, api->Node_GetAttributes, source)) {
    if (std::optional<Attribute> value = read_attribute(attribute))
      node.attributes[get<const char*>(api->OpAttr_GetName, attribute)] = *std::move(value);
  }
  for (const auto& [name, graph] : graphs_within(source))
    node.attributes[name] = std::make_shared<const ModelGraph>(read_nested(graph));
  return node;
}

Model read_model(const OrtGraph* graph, const std::vector<const OrtNode*>& nodes,
                 const Overrides& overrides) {
  Model model = {.opsets = opsets_of(graph)};
  std::set<std::string> known;
  for (const OrtNode* node : nodes) {
    for (const OrtValueInfo* value : values_made(node)) known.insert(name_of(value));
  }
  for (const OrtNode* node : nodes) {
    for (const OrtValueInfo* value : values_read(node)) {
      if (!known.insert(name_of(value)).second) continue;
      overrides.is_fixed(value) ? add_weight(model.graph, value)
                                : model.graph.inputs.push_back(describe(value));
    }
    model.graph.nodes.push_back(read_node(node));
  }
  return model;
}

}  // namespace ingot::ort
