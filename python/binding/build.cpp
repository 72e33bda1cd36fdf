// Builds a Model from Python's own containers, for front ends that have no ONNX file.

#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "binding.h"

namespace ingot::python {
namespace {

using Names = std::vector<std::string>;

ModelGraph read_graph(nb::handle source);

/// A copy, so that the Model neither follows later writes to the array nor keeps it alive.
Tensor snapshot(nb::handle array, const std::string& name) {
  const Tensor source = borrow(array, {.role = "weight", .name = name});
  const Unlocked unlocked;
  if (!source.on_host()) return source.to_host();
  const Tensor result = Tensor::empty(source.dtype(), source.shape());
  copy(source, result);
  return result;
}

Attribute read_attribute(nb::handle value) {
  if (nb::isinstance<nb::int_>(value)) return nb::cast<std::int64_t>(value);
  if (nb::isinstance<nb::float_>(value)) return nb::cast<float>(value);
  if (nb::isinstance<nb::str>(value)) return nb::cast<std::string>(value);
  if (nb::hasattr(value, "nodes")) return std::make_shared<const ModelGraph>(read_graph(value));
  return nb::cast<std::vector<std::int64_t>>(value);
}

ValueInfo read_input(nb::handle input) {
  ValueInfo info = {.name = nb::cast<std::string>(input[0])};
  if (!input[1].is_none()) info.dtype = dtype_from_onnx(nb::cast<std::int64_t>(input[1]));
  if (input[2].is_none()) return info;
  info.shape.emplace();
  for (const nb::handle axis : input[2]) {
    info.shape->push_back(nb::isinstance<nb::str>(axis) ? DeclaredDim{.name = nb::cast<std::string>(axis)}
                                                        : DeclaredDim{.size = nb::cast<std::int64_t>(axis)});
  }
  return info;
}

ModelNode read_node(nb::handle source) {
  ModelNode node = {.name = nb::cast<std::string>(source[0]),
                    .domain = nb::cast<std::string>(source[1]),
                    .op_type = nb::cast<std::string>(source[2]),
                    .inputs = nb::cast<Names>(source[3]),
                    .outputs = nb::cast<Names>(source[4])};
  for (const auto [name, value] : nb::cast<nb::dict>(source[5]))
    node.attributes.emplace(nb::cast<std::string>(name), read_attribute(value));
  return node;
}

ModelGraph read_graph(nb::handle source) {
  ModelGraph graph;
  for (const nb::handle input : source.attr("inputs")) graph.inputs.push_back(read_input(input));
  for (const nb::handle name : source.attr("outputs"))
    graph.outputs.push_back({.name = nb::cast<std::string>(name)});
  for (const nb::handle node : source.attr("nodes")) graph.nodes.push_back(read_node(node));
  for (const auto [key, array] : nb::cast<nb::dict>(source.attr("initializers"))) {
    const auto name = nb::cast<std::string>(key);
    graph.initializers.emplace(name, snapshot(array, name));
  }
  return graph;
}

}  // namespace

void bind_build(nb::module_& module) {
  module.def("build_model", [](nb::handle graph, std::map<std::string, int> opsets) {
    return Model{read_graph(graph), std::move(opsets)};
  });
}

}  // namespace ingot::python
