// The layer that ingot.migraphx shares with MIGraphX's C API and its driver.
//
// A program is read and changed only with the GIL. Long work is done without it, on a copy.

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "binding.h"
#include "data/text.h"
#include "modules/printing.h"
#include "program/files.h"

namespace ingot::python {
namespace {

using mgx::Instruction;
using mgx::InstructionRef;
using mgx::Module;
using mgx::Shape;
using Path = std::filesystem::path;
using RangeFields = std::tuple<std::int64_t, std::int64_t, std::set<std::int64_t>>;

mgx::Range to_range(const RangeFields& fields) { return std::make_from_tuple<mgx::Range>(fields); }

std::vector<mgx::Range> to_ranges(const std::vector<RangeFields>& fields) {
  std::vector<mgx::Range> ranges;
  for (const RangeFields& each : fields) ranges.push_back(to_range(each));
  return ranges;
}

template <class Value>
bool try_attribute(nb::handle object, Attribute& attribute) {
  Value value;
  if (!nb::try_cast(object, value)) return false;
  attribute = std::move(value);
  return true;
}

/// From its name, a dict of its attributes, and whether it is a macro.
mgx::Operation to_operation(const nb::tuple& fields) {
  mgx::Operation op = {nb::cast<std::string>(fields[0]), {}, nb::cast<bool>(fields[2])};
  for (const auto [key, value] : nb::cast<nb::dict>(fields[1])) {
    const std::string name = nb::str(key).c_str();
    Attribute& attribute = op.attributes[name];
    if (try_attribute<std::int64_t>(value, attribute) || try_attribute<float>(value, attribute) ||
        try_attribute<std::string>(value, attribute) || try_attribute<Extents>(value, attribute) ||
        try_attribute<std::vector<float>>(value, attribute) || try_attribute<mgx::Names>(value, attribute))
      continue;
    mgx::fail<ModelError>(
        "the attribute '{}' of {} is {}, but must be a number, a string, or a list of either", name, op.name,
        nb::repr(value).c_str());
  }
  return op;
}

/// A tensor is flattened as `op` takes one, and a subgraph is left out.
nb::tuple fields_of(const mgx::Operation& op) {
  nb::dict values;
  for (const auto& entry : op.attributes) {
    const std::string& name = entry.first;
    const auto add = [&]<class Value>(const Value& value) {
      if constexpr (std::is_same_v<Value, Tensor>) {
        if (!value.defined()) return;
        values[to_str(name + ".type")] = mgx::name_of(value.dtype());
        values[to_str(name + ".lens")] = value.shape();
        values[to_str(name + ".data")] =
            is_float(value.dtype()) ? nb::cast(value.to_doubles()) : nb::cast(value.to_integers());
      } else if constexpr (std::is_same_v<Value, std::string>) {
        values[to_str(name)] = to_str(value);
      } else if constexpr (!std::is_same_v<Value, ValueInfo> &&
                           !std::is_same_v<Value, std::shared_ptr<const ModelGraph>>) {
        values[to_str(name)] = value;
      }
    };
    std::visit(add, entry.second);
  }
  return nb::make_tuple(to_str(op.name), values, op.is_macro);
}

using Operands = std::vector<const Instruction*>;

/// Not the pointers that nanobind would make, which need the GIL to be dropped.
mgx::Instructions owners_of(const Operands& operands) {
  mgx::Instructions owners;
  for (const Instruction* operand : operands) owners.push_back(operand->self.lock());
  return owners;
}

std::string_view view_of(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

/// Bytes are a file's contents, and anything else names one.
template <class FromBytes, class FromFile>
mgx::Program read_source(nb::handle source, const FromBytes& from_bytes, const FromFile& from_file) {
  const bool is_contents = nb::isinstance<nb::bytes>(source);
  const std::string_view bytes = is_contents ? view_of(nb::borrow<nb::bytes>(source)) : std::string_view();
  Path file;
  if (!is_contents && !nb::try_cast(source, file))
    mgx::fail<FileError>("{} cannot be the name of a file", nb::repr(source).c_str());
  const Unlocked unlocked;
  return is_contents ? from_bytes(bytes) : from_file(file);
}

mgx::Program parse(nb::handle source, std::int64_t default_size,
                   const std::optional<RangeFields>& default_range,
                   const std::map<std::string, RangeFields>& by_symbol,
                   const std::map<std::string, Extents>& sizes,
                   const std::map<std::string, std::vector<RangeFields>>& ranges,
                   std::optional<std::int64_t> unknown_trips, std::optional<std::int64_t> most_trips,
                   const Path& data_folder) {
  mgx::ParseOptions options = {.default_size = default_size,
                               .sizes = sizes,
                               .loops = {unknown_trips, most_trips},
                               .data_folder = data_folder};
  if (default_range) options.default_range = to_range(*default_range);
  for (const auto& [name, fields] : by_symbol) options.by_symbol.emplace(name, to_range(fields));
  for (const auto& [name, fields] : ranges) options.ranges[name] = to_ranges(fields);
  return read_source(
      source, [&](std::string_view bytes) { return parse_bytes(std::as_bytes(std::span(bytes)), options); },
      [&](const Path& file) { return parse_file(file, options); });
}

mgx::Program load_program(nb::handle source) {
  return read_source(
      source, [](std::string_view bytes) { return load_bytes(bytes, mgx::Gpu::first); },
      [](const Path& file) { return mgx::load(file, mgx::Gpu::first); });
}

void compile_program(mgx::Program& self, const std::string& name, const std::string& backend,
                     bool offload_copy, bool exhaustive_tune) {
  const mgx::Program copy = self;
  std::shared_ptr<const mgx::Executable> made;
  {
    const Unlocked unlocked;
    made = copy.make_executable({name, backend},
                                {offload_copy, exhaustive_tune ? Tune::exhaustive : Tune::quick});
  }
  self.become(std::move(made));
}

/// Values under other names than the program's parameters are not looked at.
std::vector<Array> run(const mgx::Program& self, const nb::dict& params, std::optional<Stream> stream,
                       const std::string& stream_type) {
  if (stream) mgx::require_stream_type(stream_type);
  const mgx::Executable& executable = self.compiled();
  const std::shared_ptr<const mgx::Executable> kept = self.executable;
  Consumer consumer = {.stream = stream.value_or(0)};
  mgx::Arguments arguments;
  for (const auto [key, value] : params) {
    const std::string name = nb::str(key).c_str();
    const bool is_buffer = find_shape(executable.buffers(), name) != nullptr;
    const bool is_read = is_buffer || find_shape(executable.description.parameters, name) != nullptr;
    arguments[name] =
        is_read ? borrow(value, {is_buffer ? "parameter" : "input", name, &consumer, is_buffer}) : Tensor();
  }
  std::vector<Array> results;
  {
    const Unlocked unlocked;
    for (Tensor& result : executable.run(arguments, stream)) results.push_back({std::move(result)});
  }
  arguments.clear();
  release_dropped_owners();
  return results;
}

void bind_shape(nb::module_& module) {
  nb::class_<Shape>(module, "MgxShape")
      .def("__init__",
           [](Shape* self, int type, const Extents& lens, const Extents& strides,
              const std::vector<RangeFields>& ranges) {
             const DType dtype = mgx::type_numbered(type);
             new (self) Shape(ranges.empty() ? Shape(dtype, lens, strides)
                                             : Shape::ranged(dtype, to_ranges(ranges)));
           })
      .def_prop_ro("type", [](const Shape& self) { return mgx::number_of(self.type()); })
      .def_prop_ro("type_name", [](const Shape& self) { return mgx::name_of(self.type()); })
      .def_prop_ro("lens", &Shape::lens)
      .def_prop_ro("strides", &Shape::strides)
      .def_prop_ro("ranges",
                   [](const Shape& self) {
                     std::vector<RangeFields> fields;
                     for (const mgx::Range& axis : self.ranges())
                       fields.emplace_back(axis.min, axis.max, axis.optimals);
                     return fields;
                   })
      .def_prop_ro("elements", &Shape::elements)
      .def_prop_ro("span", &Shape::span)
      .def_prop_ro("bytes", &Shape::bytes)
      .def_prop_ro("is_packed", &Shape::is_packed)
      .def_prop_ro("is_transposed", &Shape::is_transposed)
      .def_prop_ro("is_standard", &Shape::is_standard)
      .def("__eq__", &Shape::operator==)
      .def("__str__", [](const Shape& self) { return to_text(self); });
  module.def("mgx_type_named", [](const std::string& name) { return mgx::number_of(mgx::type_named(name)); });
  module.def("mgx_dtype_name", [](int type) { return to_string(mgx::type_numbered(type)); });
  module.def(
      "mgx_generate",
      [](const Shape& shape, std::uint64_t seed) { return Array{generate_argument(shape, seed)}; },
      nb::call_guard<Unlocked>());
  module.def(
      "mgx_save_argument",
      [](const Array& array, const Path& file) { mgx::save_argument(array.tensor, file); },
      nb::call_guard<Unlocked>());
  module.def(
      "mgx_load_argument", [](const Path& file) { return Array{mgx::load_argument(file)}; },
      nb::call_guard<Unlocked>());
}

void bind_module(nb::module_& module) {
  module.def("mgx_check", [](const nb::tuple& fields) {
    const mgx::Operation op = to_operation(fields);
    require_known(op);
    return to_str(to_text(op));
  });
  nb::class_<Instruction>(module, "MgxInstruction")
      .def_prop_ro("op", [](const Instruction& self) { return fields_of(self.op); })
      .def_prop_ro("inputs", [](const Instruction& self) { return self.inputs; })
      .def_prop_ro("users",
                   [](const Instruction& self) {
                     mgx::Instructions users;
                     for (const auto& user : self.users) {
                       if (const InstructionRef alive = user.lock()) users.push_back(alive);
                     }
                     return users;
                   })
      .def_prop_ro("shape", [](const Instruction& self) { return self.shape(); })
      .def_prop_ro("literal",
                   [](const Instruction& self) {
                     if (!self.is("@literal") || !self.constant.defined())
                       mgx::fail<ModelError>("the instruction is {}, not a literal of numbers", self.op.name);
                     // A model's weights are never written.
                     return Array{mgx::host_copy(self.constant)};
                   })
      .def("__str__", [](const Instruction& self) { return to_str(to_text(self.op)); });
  nb::class_<Module>(module, "MgxModule")
      .def(nb::init<std::string>())
      .def("instructions", &Module::instructions)
      .def("add_parameter", &Module::add_parameter)
      .def("add_literal", [](Module& self, const Array& array) { return self.add_literal(array.tensor); })
      .def(
          "add_instruction",
          [](Module& self, const nb::tuple& op, const Operands& inputs,
             const std::vector<const Module*>& branches, const Instruction* position) {
            return self.add_instruction(to_operation(op), owners_of(inputs), branches,
                                        position != nullptr ? position->self.lock() : nullptr);
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg().none())
      .def("add_return",
           [](Module& self, const Operands& inputs) { return self.add_return(owners_of(inputs)); })
      .def("replace_return",
           [](Module& self, const Operands& inputs) { return self.replace_return(owners_of(inputs)); })
      .def("to_python", [](const Module& self) { return to_str(to_python(self)); })
      .def("__str__", [](const Module& self) { return to_str(to_text(self)); });
}

void bind_whole(nb::module_& module) {
  using mgx::Program;
  nb::class_<Program>(module, "MgxProgram")
      .def(nb::init<>())
      .def_prop_ro("main", [](Program& self) { return &self.main; })
      .def_prop_ro("is_compiled", [](const Program& self) { return self.executable != nullptr; })
      .def("parameters", &Program::parameters)
      .def("output_shapes", &Program::output_shapes)
      .def("compile", compile_program)
      .def("run", run, nb::arg(), nb::arg().none(), nb::arg())
      .def("uncompiled", &Program::uncompiled)
      .def("halve", [](Program& self, const std::string& precision,
                       const std::set<std::string>& names) { self.halve(parse_precision(precision), names); })
      .def("layers_other_than", &Program::layers_other_than)
      .def("adopt", [](Program& self, const Model& model, const std::string& precision,
                       const mgx::Names& kept) { self.adopt(model, parse_precision(precision), kept); })
      .def("autocast_fp8", &Program::autocast_fp8)
      .def("save",
           [](const Program& self, const Path& file) {
             const Program copy = self;  // NOLINT(performance-unnecessary-copy-initialization)
             const Unlocked unlocked;
             save(copy, file);
           })
      .def("serialize",
           [](const Program& self, bool as_json) {
             const Program copy = self;  // NOLINT(performance-unnecessary-copy-initialization)
             std::string bytes;
             {
               const Unlocked unlocked;
               bytes = as_json ? save_json(copy) : save_bytes(copy);
             }
             return nb::bytes(bytes.data(), bytes.size());
           })
      .def("__eq__", [](const Program& a, const Program& b) { return are_equal(a, b); })
      .def("__str__", [](const Program& self) { return to_str(self.text()); });
  module.def("mgx_parse", parse, nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg(), nb::arg(),
             nb::arg().none(), nb::arg().none(), nb::arg());
  module.def("mgx_refuse_tensorflow", [] { mgx::refuse_tensorflow(); });
  module.def("mgx_onnx_operators", mgx::onnx_operators);
  module.def("mgx_load", load_program);
  module.def("mgx_from_model", [](const Model& model, const mgx::Parameters& parameters) {
    return Program{Module(model, parameters)};
  });
  module.def(
      "mgx_from_saved",
      [](const nb::bytes& saved, const mgx::Parameters& parameters, const std::string& target,
         const std::optional<std::map<std::string, std::string>>& buffer_names) {
        const mgx::Description description = {parameters, target, buffer_names};
        const std::string_view bytes = view_of(saved);
        const Unlocked unlocked;
        return load_bytes(bytes, mgx::Gpu::first, &description);
      },
      nb::arg(), nb::arg(), nb::arg(), nb::arg().none());
}

}  // namespace

void bind_migraphx_program(nb::module_& module) {
  bind_shape(module);
  bind_module(module);
  bind_whole(module);
  module.def("mgx_set_gpu", mgx::set_gpu_target, nb::arg().none(), nb::call_guard<Unlocked>());
  module.def(
      "mgx_target", [](const std::string& name) { return get_target(name, mgx::Gpu::first).backend; },
      nb::call_guard<Unlocked>());
  module.def(
      "mgx_gpu_or_cpu", [] { return gpu_or_cpu(mgx::Gpu::first).backend; }, nb::call_guard<Unlocked>());
}

}  // namespace ingot::python
