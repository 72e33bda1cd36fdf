// A model as instructions. Each node stays one instruction with ONNX's operands and attributes, under the
// name of MIGraphX's counterpart.
#include <algorithm>
#include <map>
#include <optional>
#include <utility>

#include "data/argument.h"
#include "data/text.h"
#include "ingot/inspect.h"
#include "ingot/model_node.h"
#include "modules/module.h"

namespace ingot::mgx {
namespace {

/// Nothing if one of the first `count` nodes does not lower, or has a result that is sized by data.
std::optional<std::vector<Output>> sized_results(const Model& model, const Parameters& parameters,
                                                 std::size_t count) try {
  Names wanted;
  for (std::size_t i = 0; i < count; ++i) {
    for (const std::string& name : model.graph.nodes[i].outputs) {
      if (!name.empty()) wanted.push_back(name);
    }
  }
  std::vector<Output> outputs =
      wanted.empty() ? std::vector<Output>() : infer_outputs(model, parameters, wanted);
  return std::ranges::all_of(outputs, &Output::is_sized) ? std::optional(std::move(outputs)) : std::nullopt;
} catch (const ModelError&) {
  return std::nullopt;
}

/// One such node hides every size from a lowering, so this finds the first by bisection.
std::map<std::string, Shape> known_shapes(const Model& model, const Parameters& parameters) {
  std::map<std::string, Shape> shapes;
  std::size_t good = 0;
  std::size_t bad = model.graph.nodes.size() + 1;
  for (std::size_t count = bad - 1; count > good; count = (good + bad) / 2) {
    const std::optional<std::vector<Output>> outputs = sized_results(model, parameters, count);
    (outputs ? good : bad) = count;
    for (const Output& output : outputs.value_or(std::vector<Output>()))
      shapes.emplace(output.name, output.shape);
  }
  return shapes;
}

class Lister {
 public:
  Lister(const Model& model, const Parameters& parameters)
      : model_(model), shapes_(known_shapes(model, parameters)) {
    for (const auto& [name, shape] : parameters)
      add({.op = {"@param", {{"parameter", name}}}, .shapes = {shape}, .values = {name}});
    for (const auto& [name, tensor] : model.graph.initializers) add_literal(name, tensor);
    for (const ModelNode& node : model.graph.nodes) add_node(node);
    Instruction last = {{"@return"}};
    for (const ValueInfo& output : model.graph.outputs)
      last.inputs.push_back(find(last.values.emplace_back(output.name)));
    all.push_back(linked(std::move(last)));
  }

  Instructions all;

 private:
  InstructionRef add(Instruction instruction) {
    const InstructionRef added = all.emplace_back(linked(std::move(instruction)));
    if (added->values.size() == 1) by_value_[added->values[0]] = added;
    return added;
  }

  InstructionRef find(const std::string& value) {
    if (const auto found = by_value_.find(value); found != by_value_.end()) return found->second;
    if (!value.empty()) fail<ModelError>("no input, initializer or earlier node defines '{}'", value);
    return add({.op = {"undefined"}, .shapes = {Shape(DType::f32, {0})}, .values = {""}});
  }

  void add_literal(const std::string& name, const Tensor& tensor) {
    Instruction literal = {.op = {"@literal"}, .constant = tensor, .values = {name}};
    if (tensor.defined()) literal.shapes = {shape_of(tensor)};
    add(std::move(literal));
  }

  /// Empty unless all are known.
  std::vector<Shape> shapes_of(const Names& values) const {
    std::vector<Shape> shapes;
    for (const std::string& name : values) {
      if (!name.empty() && !shapes_.contains(name)) return {};
      shapes.push_back(name.empty() ? Shape(DType::f32, {0}) : shapes_.at(name));
    }
    return shapes;
  }

  void add_node(const ModelNode& node) {
    Names values = node.outputs;
    while (!values.empty() && values.back().empty()) values.pop_back();
    if (values.empty()) return;
    if (const Tensor value = attribute_or(node, "value", Tensor());
        node.op_type == "Constant" && value.defined())
      return add_literal(values[0], value);

    Instruction instruction = {
        .op = {name_for_onnx(node.op_type), node.attributes}, .shapes = shapes_of(values), .values = values};
    const auto imported = model_.opsets.find(node.domain);
    instruction.op.attributes["onnx"] = operator_name(node);
    instruction.op.attributes["opset"] =
        std::int64_t{node.opset.value_or(imported != model_.opsets.end() ? imported->second : 1)};
    if (values.size() > 1) instruction.op.attributes["outputs"] = std::int64_t{std::ssize(values)};
    for (const std::string& name : node.inputs) instruction.inputs.push_back(find(name));
    // What its subgraphs read from outside comes last.
    const Names read = names_read(node);
    for (std::size_t i = node.inputs.size() - std::ranges::count(node.inputs, ""); i < read.size(); ++i)
      instruction.inputs.push_back(find(read[i]));
    const InstructionRef added = add(std::move(instruction));
    for (std::int64_t i = 0; i < std::ssize(values) && values.size() > 1; ++i) {
      if (values[i].empty()) continue;
      add({.op = {"get_tuple_elem", {{"index", i}}},
           .inputs = {added},
           .shapes = shapes_of({values[i]}),
           .values = {values[i]}});
    }
  }

  const Model& model_;
  std::map<std::string, Shape> shapes_;
  std::map<std::string, InstructionRef> by_value_;
};

}  // namespace

Instructions list_model(const Model& model, const Parameters& parameters) {
  return Lister(model, parameters).all;
}

}  // namespace ingot::mgx
