// Python's ingot.ModelBuilder.

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "binding.h"
#include "ingot/error.h"
#include "ingot/model_builder.h"

namespace ingot::python {
namespace {

using namespace nb::literals;
using Names = ModelBuilder::Names;

struct Subgraph {
  std::shared_ptr<const ModelGraph> graph;
};

/// `subject` is what the object was given as: "the shape of 'x'".
[[noreturn]] void refuse(const std::string& subject, nb::handle object, const char* wanted) {
  throw ModelError(subject + " is " + nb::repr(object).c_str() + ", but must be " + wanted);
}

bool is_instance(nb::handle object, const char* module, const char* type) {
  return nb::isinstance(object, nb::module_::import_(module).attr(type));
}

bool is_list(nb::handle object) {
  return nb::isinstance<nb::list>(object) || nb::isinstance<nb::tuple>(object) || PyRange_Check(object.ptr());
}

/// A copy, so that the Model neither follows later writes to the array nor keeps it alive.
Tensor snapshot(nb::handle array, const char* role, const std::string& name) try {
  const Tensor source = borrow(array, {.role = role, .name = name});
  const Unlocked unlocked;
  if (!source.on_host()) return source.to_host();
  const Tensor result = Tensor::empty(source.dtype(), source.shape());
  copy(source, result);
  return result;
} catch (const InputError& error) {
  throw ModelError(error.what());
}

DType read_dtype(nb::handle type, const std::string& subject) {
  const nb::str name(nb::module_::import_("ingot._arrays").attr("dtype_name")(type));
  if (const std::optional<DType> dtype = dtype_from_name(name.c_str())) return *dtype;
  refuse(subject, type, "one of Ingot's element types");
}

DeclaredDim read_axis(nb::handle axis, const std::string& name) {
  DeclaredDim dim;
  if (axis.is_none() || nb::try_cast(axis, dim.name)) return dim;
  if (PyIndex_Check(axis.ptr()) && nb::try_cast(axis, dim.size.emplace())) return dim;
  refuse("an axis of '" + name + "'", axis, "a size, the name of a symbol or None");
}

/// From a name with a type and a shape, either of which may be None, or from an ingot.ValueInfo.
ValueInfo read_declaration(nb::handle name, nb::handle dtype, nb::handle shape) {
  ValueInfo info;
  if (!nb::try_cast(name, info.name)) {
    if (!is_instance(name, "ingot._records", "ValueInfo") || !dtype.is_none() || !shape.is_none())
      refuse("a value's name", name, "a string, or a ValueInfo with no other type or shape");
    info = read_declaration(name.attr("name"), name.attr("dtype"), name.attr("shape"));
    info.is_sequence = static_cast<bool>(nb::bool_(name.attr("is_sequence")));
    info.is_optional = static_cast<bool>(nb::bool_(name.attr("is_optional")));
    return info;
  }
  if (!dtype.is_none()) info.dtype = read_dtype(dtype, "the type of '" + info.name + "'");
  if (shape.is_none()) return info;
  if (!is_list(shape)) refuse("the shape of '" + info.name + "'", shape, "a list of axes");
  info.shape.emplace();
  for (const nb::handle axis : shape) info.shape->push_back(read_axis(axis, info.name));
  return info;
}

/// Nothing unless the object is one number or one string.
std::optional<Attribute> read_scalar(nb::handle value, const std::string& subject) {
  if (nb::isinstance<nb::int_>(value)) {
    if (std::int64_t number = 0; nb::try_cast(value, number)) return number;
    refuse(subject, value, "within the range of int64");
  }
  if (nb::isinstance<nb::float_>(value)) return static_cast<float>(PyFloat_AsDouble(value.ptr()));
  if (std::string text; nb::try_cast(value, text)) return text;
  if (nb::bytes bytes; nb::try_cast(value, bytes)) return std::string(bytes.c_str(), bytes.size());
  if (!is_instance(value, "numpy", "generic")) return std::nullopt;
  const nb::object item = value.attr("item")();
  return item.type().is(value.type()) ? std::nullopt : read_scalar(item, subject);
}

/// One float among integers makes them all floats, and an empty list holds integers.
Attribute read_list(nb::handle list, const std::string& subject) {
  std::vector<std::int64_t> integers;
  std::vector<float> numbers;
  std::vector<std::string> strings;
  for (const nb::handle item : list) {
    const std::optional<Attribute> scalar = read_scalar(item, subject);
    if (!scalar) refuse(subject, list, "a list of numbers or of strings");
    if (const auto* text = std::get_if<std::string>(&*scalar)) strings.push_back(*text);
    if (const auto* real = std::get_if<float>(&*scalar)) numbers.push_back(*real);
    if (const auto* integer = std::get_if<std::int64_t>(&*scalar))
      numbers.push_back(static_cast<float>(integers.emplace_back(*integer)));
  }
  if (strings.empty()) return integers.size() == numbers.size() ? Attribute(integers) : Attribute(numbers);
  if (!numbers.empty()) refuse(subject, list, "a list of numbers or of strings");
  return strings;
}

Attribute read_attribute(nb::handle value, const std::string& name, const std::string& op_type) {
  const std::string subject = "the attribute '" + name + "' of " + op_type;
  if (is_list(value)) return read_list(value, subject);
  if (nb::isinstance<Subgraph>(value)) return nb::cast<const Subgraph&>(value).graph;
  if (std::optional<Attribute> scalar = read_scalar(value, subject)) return *std::move(scalar);
  if (value.is_type() || is_instance(value, "numpy", "dtype"))
    return static_cast<std::int64_t>(read_dtype(value, subject));
  if (is_instance(value, "ingot._records", "ValueInfo"))
    return read_declaration(value, nb::none(), nb::none());
  return snapshot(value, "attribute", name);
}

/// None stands for a value that is left out.
Names read_names(nb::handle values, const char* role, const std::string& op_type) {
  Names names;
  for (const nb::handle value : values) {
    if (!nb::try_cast(value, names.emplace_back()) && !value.is_none())
      refuse(std::string("an ") + role + " of " + op_type, value, "the name of a value, or None");
  }
  return names;
}

nb::object add_node(ModelBuilder& builder, const std::string& op_type, const nb::args& operands,
                    nb::handle outputs, const std::string& name, const nb::kwargs& keywords) {
  Names inputs = read_names(operands, "input", op_type);
  ModelBuilder::Attributes attributes;
  for (const auto [key, value] : keywords) {
    const std::string attribute = nb::str(key).c_str();
    if (!value.is_none()) attributes.emplace_back(attribute, read_attribute(value, attribute, op_type));
  }
  if (outputs.is_none()) return to_str(builder.node(op_type, std::move(inputs), std::move(attributes), name));
  if (std::uint16_t count = 0; nb::try_cast(outputs, count))
    return nb::cast(builder.node(count, op_type, std::move(inputs), std::move(attributes), name));
  if (!is_list(outputs))
    refuse("`outputs` of " + op_type, outputs, "a count up to 65535, or a list of names");
  const Names names = read_names(outputs, "output", op_type);
  builder.node_into(names, op_type, std::move(inputs), std::move(attributes), name);
  return nb::cast(names);
}

void add_output(ModelBuilder& builder, nb::handle name, const std::optional<std::string>& value,
                nb::handle dtype, nb::handle shape) {
  const ValueInfo info = read_declaration(name, dtype, shape);
  builder.output(info, value.value_or(info.name));
}

}  // namespace

void bind_build(nb::module_& module) {
  // NOLINTNEXTLINE(bugprone-unused-raii): the module keeps the class.
  nb::class_<Subgraph>(module, "Subgraph", "A graph for an attribute of If, Loop or Scan.");
  nb::class_<ModelBuilder>(module, "ModelBuilder",
                           "Makes a Model from ONNX operators, or a longer copy of one. A value is its name.")
      .def(
          "__init__",
          [](ModelBuilder* self, const Model* model, std::optional<int> opset) {
            if (model != nullptr) {
              new (self) ModelBuilder(*model, opset);
            } else {
              new (self) ModelBuilder(opset.value_or(ModelBuilder::default_opset));
            }
          },
          "model"_a = nb::none(), nb::kw_only(), "opset"_a = nb::none())
      .def("import_domain", &ModelBuilder::import_domain, "domain"_a, "version"_a,
           "Sets the version of a domain other than ONNX's own, which is otherwise 1.")
      .def("set_prefix", &ModelBuilder::set_prefix, "prefix"_a,
           "Starts the name of each node that is made from now on.")
      .def("fresh", &ModelBuilder::fresh, "hint"_a, "Reserves a name that nothing in the model has.")
      .def(
          "input",
          [](ModelBuilder& self, nb::handle name, nb::handle dtype, nb::handle shape) {
            return self.input(read_declaration(name, dtype, shape));
          },
          "name"_a, "dtype"_a = nb::none(), "shape"_a = nb::none(),
          "Declares an input. An axis is a size, the name of a symbol or None.")
      .def("output", add_output, "name"_a, "value"_a = nb::none(), "dtype"_a = nb::none(),
           "shape"_a = nb::none(), "Declares an output, which is `value` or else the value of that name.")
      .def(
          "weight",
          [](ModelBuilder& self, const std::string& name, nb::handle array) {
            return self.weight(name, snapshot(array, "weight", name));
          },
          "name"_a, "array"_a, "Copies an array into the model.")
      .def(
          "constant",
          [](ModelBuilder& self, nb::handle array, const std::string& hint) {
            return self.constant(snapshot(array, "weight", hint), hint);
          },
          "array"_a, "hint"_a = "constant", "A weight with a fresh name.")
      .def(
          "scalar",
          [](ModelBuilder& self, double number, nb::handle dtype) {
            return self.scalar(number, read_dtype(dtype, "the type of a scalar"));
          },
          "number"_a, "dtype"_a, "A constant with no axes.")
      .def("integers", &ModelBuilder::integers, "numbers"_a, "A constant vector of int64.")
      .def("node", add_node, "op_type"_a, "inputs"_a, "outputs"_a = nb::none(), "name"_a = "", "attributes"_a,
           "Adds a node and returns its output, or a list if `outputs` gives their count or their names.")
      .def(
          "subgraph",
          [](ModelBuilder& self, const nb::callable& body) {
            return Subgraph{self.subgraph([&] { body(); })};
          },
          "body"_a,
          "The graph of the inputs, nodes and outputs that `body()` adds. It may read outer values.")
      .def("build", &ModelBuilder::build, "Hands the model over, which ends the builder's use.")
      .attr("__module__") = "ingot";
}

}  // namespace ingot::python
