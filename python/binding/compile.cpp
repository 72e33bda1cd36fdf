#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include "binding.h"
#include "ingot/program.h"

namespace ingot::python {
namespace {

/// Python's `source` is a Model or a path. A file's weights are handed over, so that compiling can free them.
Program compile_source(nb::handle source, const nb::dict& keywords) {
  const Options options = read_options(keywords);
  if (nb::isinstance<Model>(source)) {
    const Model& model = nb::cast<const Model&>(source);
    const Unlocked unlocked;
    return compile(model, options);
  }
  std::filesystem::path file;
  if (!nb::try_cast(source, file))
    throw FileError(std::string(nb::repr(source).c_str()) + " cannot be the name of a file");
  const Unlocked unlocked;
  return compile(file, options);
}

Model parse_bytes(nb::handle bytes, const std::filesystem::path& data_folder) {
  const Tensor contents = borrow(bytes, {.role = "argument", .name = "model"}).dense();
  const Unlocked unlocked;
  return parse_onnx({contents.data_as<const std::byte>(), static_cast<std::size_t>(contents.bytes())},
                    data_folder);
}

Program load_bytes(const nb::bytes& contents, const std::optional<std::string>& target,
                   std::optional<int> device) {
  const std::string_view bytes(contents.c_str(), contents.size());
  const Unlocked unlocked;
  return deserialize(bytes, target, device);
}

nb::object declared_shape(const ValueInfo& value) {
  if (!value.shape) return nb::none();
  nb::list sizes;
  for (const DeclaredDim& dim : *value.shape) {
    if (dim.size) {
      sizes.append(*dim.size);
    } else if (dim.name.empty()) {
      sizes.append(nb::none());
    } else {
      sizes.append(to_str(dim.name));
    }
  }
  return nb::tuple(sizes);
}

}  // namespace

nb::list describe(const std::vector<ValueInfo>& values) {
  const nb::object record = nb::module_::import_("ingot._records").attr("ValueInfo");
  nb::list result;
  for (const ValueInfo& value : values) {
    result.append(record(to_str(value.name), value.dtype ? numpy_dtype(*value.dtype) : nb::none(),
                         declared_shape(value), value.is_sequence, value.is_optional));
  }
  return result;
}

void bind_compile(nb::module_& module) {
  nb::class_<Model>(module, "Model",
                    "A model that has been read, with its weights. It can be compiled many times.")
      .def_prop_ro("inputs", [](const Model& self) { return describe(self.graph.inputs); })
      .def_prop_ro("outputs", [](const Model& self) { return describe(self.graph.outputs); })
      .attr("__module__") = "ingot";
  module.def("read_onnx", read_onnx, nb::call_guard<Unlocked>());
  module.def("parse_onnx", parse_bytes);
  module.def("compile", compile_source);
  module.def("deserialize", load_bytes, nb::arg("contents"), nb::arg("target").none(),
             nb::arg("device").none());
  module.def("load", load, nb::arg("file"), nb::arg("target").none(), nb::arg("device").none(),
             nb::call_guard<Unlocked>());
}

}  // namespace ingot::python
