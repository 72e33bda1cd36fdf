// What ingot.migraphx needs beyond the public API: raw memory, and a look inside a Model.

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "binding.h"

namespace ingot::python {
namespace {

DType dtype_named(const std::string& name) { return dtype_from_name(name).value(); }

Array as_tensor(nb::handle array, const std::string& name) {
  return {borrow(array, {.role = "argument", .name = name})};
}

nb::tuple layout_of(const Array& array) {
  const Tensor& tensor = array.tensor;
  return nb::make_tuple(reinterpret_cast<std::uintptr_t>(tensor.data()), tensor.strides(),
                        tensor.memory() == Memory::host);
}

Array strided(const Array& array, const Extents& shape, const Extents& strides) {
  return {array.tensor.strided(shape, strides)};
}

Array wrap_address(std::uintptr_t address, const std::string& dtype, std::int64_t count,
                   const std::string& target) {
  void* data = reinterpret_cast<void*>(address);
  const std::shared_ptr<Device>& device = device_of(target, 0);
  const Memory memory = device ? memory_at(*device, data) : Memory::host;
  return {Tensor(dtype_named(dtype), {count}, {}, data, std::make_shared<char>(), memory,
                 memory == Memory::host ? nullptr : device)};
}

Array allocate(const std::string& dtype, std::int64_t count, const std::string& target, bool pinned) {
  const std::shared_ptr<Device>& device = device_of(target, 0);
  const Unlocked unlocked;
  if (!device) return {Tensor::empty(dtype_named(dtype), {count})};
  return {allocate_tensor(*device, dtype_named(dtype), {count}, pinned ? Memory::pinned : Memory::device)};
}

void copy_tensor(const Array& from, const Array& to) {
  const Unlocked unlocked;
  copy(from.tensor, to.tensor);
}

void synchronize(const std::string& target) {
  const std::shared_ptr<Device>& device = device_of(target, 0);
  const Unlocked unlocked;
  if (device) synchronize_all_streams(*device);
}

/// `shapes` gives some inputs a size or a symbol's name for each axis. The outputs' shapes become unknown.
Model redeclare_inputs(Model model, const nb::dict& shapes) {
  for (ValueInfo& input : model.graph.inputs) {
    const nb::str name = to_str(input.name);
    if (!shapes.contains(name)) continue;
    input.shape.emplace();
    for (const nb::handle axis : shapes[name]) {
      input.shape->push_back(nb::isinstance<nb::str>(axis)
                                 ? DeclaredDim{.name = nb::cast<std::string>(axis)}
                                 : DeclaredDim{.size = nb::cast<std::int64_t>(axis)});
    }
  }
  for (ValueInfo& output : model.graph.outputs) output.shape.reset();
  return model;
}

nb::list list_nodes(const Model& model) {
  const auto names = [](const std::vector<std::string>& values) {
    nb::list result;
    for (const std::string& value : values) result.append(to_str(value));
    return result;
  };
  nb::list nodes;
  for (const ModelNode& node : model.graph.nodes)
    nodes.append(
        nb::make_tuple(to_str(node.name), to_str(node.op_type), names(node.inputs), names(node.outputs)));
  return nodes;
}

}  // namespace

void bind_migraphx(nb::module_& module) {
  module.def("as_tensor", as_tensor, nb::arg("array").none(), nb::arg("name"));
  module.def("layout_of", layout_of);
  module.def("strided", strided);
  module.def("wrap_address", wrap_address);
  module.def("allocate", allocate);
  module.def("copy", copy_tensor);
  module.def("synchronize", synchronize);
  module.def("redeclare_inputs", redeclare_inputs);
  module.def("list_nodes", list_nodes);
}

}  // namespace ingot::python
