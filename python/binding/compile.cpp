#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "base/check.h"
#include "binding.h"
#include "ingot/program.h"

namespace ingot::python {
namespace {

template <class T>
T read_option(nb::handle value, std::string_view name, std::string_view expected) {
  T result{};
  if (!nb::try_cast(value, result))
    fail<OptionError>("{} is {}, but must be {}", name, nb::repr(value).c_str(), expected);
  return result;
}

/// The keyword arguments of ingot.compile, where None leaves an option at its default.
class Keywords {
 public:
  explicit Keywords(nb::dict keywords) : keywords_(std::move(keywords)) {}

  template <class T>
  std::optional<T> get(const char* name, std::string_view expected) const {
    const nb::object value = find(name);
    if (value.is_none()) return std::nullopt;
    return read_option<T>(value, name, expected);
  }

  std::optional<std::string> word(const char* name) const { return get<std::string>(name, "a string"); }

  std::vector<std::string> words(const char* name) const {
    if (nb::isinstance<nb::str>(find(name))) return {*word(name)};
    return get<std::vector<std::string>>(name, "a list of strings").value_or(std::vector<std::string>{});
  }

  std::vector<std::pair<std::string, nb::object>> items(const char* name) const {
    std::vector<std::pair<std::string, nb::object>> result;
    const nb::object mapping = find(name);
    if (mapping.is_none()) return result;
    if (!nb::hasattr(mapping, "keys"))
      fail<OptionError>("{} is {}, but must be a dict", name, nb::repr(mapping).c_str());
    for (const nb::handle key : mapping)
      result.emplace_back(read_option<std::string>(key, text("a key of {}", name), "a string"), mapping[key]);
    return result;
  }

 private:
  nb::object find(const char* name) const { return keywords_.attr("get")(name); }

  nb::dict keywords_;
};

DType read_dtype(nb::handle value, const std::string& name) {
  const nb::str spelling(nb::module_::import_("ingot._arrays").attr("dtype_name")(value));
  if (const auto dtype = dtype_from_name(spelling.c_str())) return *dtype;
  fail<OptionError>("io_types['{}'] is {}, but must be an element type such as 'float16'", name,
                    nb::repr(value).c_str());
}

Options plain_options(const Keywords& keywords) {
  Options options;
  if (const auto target = keywords.word("target")) options.target = *target;
  if (const auto device = keywords.get<int>("device", "an integer")) options.device = *device;
  options.threads = keywords.get<int>("threads", "an integer");
  if (const auto precision = keywords.word("precision")) options.precision = parse_precision(*precision);
  options.keep_float = keywords.words("keep_float");
  for (const auto& [name, type] : keywords.items("io_types")) options.io_types[name] = read_dtype(type, name);
  options.outputs = keywords.words("outputs");
  for (const auto& [name, sizes] : keywords.items("shapes")) {
    if (std::int64_t size = 0; PySequence_Check(sizes.ptr()) == 0 && nb::try_cast(sizes, size)) {
      options.symbol_sizes[name] = size;
    } else {
      options.input_shapes[name] = read_option<Extents>(sizes, text("shapes['{}']", name),
                                                        "a symbol's size or the list of an input's sizes");
    }
  }
  options.batch_buckets = keywords.get<Extents>("batch_buckets", "a list of sizes").value_or(Extents());
  if (const auto tune = keywords.word("tune")) options.tune = parse_tune(*tune);
  for (const std::string& family : keywords.words("kernels"))
    options.kernels.push_back(parse_kernel_family(family));
  if (const auto replay = keywords.word("replay")) options.replay = parse_replay(*replay);
  options.verify_replay = keywords.get<double>("verify_replay", "True, False or a tolerance");
  if (const auto coalesce = keywords.get<bool>("coalesce_io", "True or False"))
    options.coalesce_io = *coalesce;
  options.memory_limit = keywords.get<std::int64_t>("memory_limit", "a number of bytes");
  options.seed = keywords.get<std::uint64_t>("seed", "an integer from 0 to 2**64 - 1");
  if (const auto dump = keywords.get<std::filesystem::path>("dump", "a path")) options.dump = *dump;
  return options;
}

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

Options read_options(const nb::dict& keywords) {
  Options options = plain_options(Keywords(keywords));
  options.quantization = read_quantization(keywords);
  return options;
}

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
