#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "binding.h"
#include "ingot/ingot.h"

namespace ingot::python {
namespace {

using namespace nb::literals;

template <class Kind>
bool is(const std::exception& error) {
  return dynamic_cast<const Kind*>(&error) != nullptr;
}

const char* class_name(const std::exception& error) {
  if (is<UnsupportedError>(error)) return "UnsupportedError";
  if (is<ModelError>(error)) return "ModelError";
  if (is<FileError>(error) || is<std::filesystem::filesystem_error>(error)) return "FileError";
  if (is<OverloadedError>(error)) return "OverloadedError";
  if (is<OptionError>(error)) return "OptionError";
  if (is<InputError>(error)) return "InputError";
  if (is<OutOfMemoryError>(error) || is<std::bad_alloc>(error)) return "OutOfMemoryError";
  if (is<DeviceError>(error)) return "DeviceError";
  return is<Error>(error) && !is<InternalError>(error) ? "Error" : "InternalError";
}

void translate(const std::exception_ptr& thrown, void* errors_module) {
  try {
    std::rethrow_exception(thrown);
  } catch (const std::exception& error) {
    const nb::object type = nb::handle(static_cast<PyObject*>(errors_module)).attr(class_name(error));
    PyErr_SetObject(type.ptr(), to_str(error.what()).ptr());
  }
}

void log_to_python(LogLevel level, const std::string& message) {
  const Locked locked;
  try {
    const int python_level = 10 * (static_cast<int>(level) + 1);
    nb::module_::import_("ingot._setup").attr("log")(python_level, to_str(message));
  } catch (nb::python_error& error) {
    error.discard_as_unraisable("logging a message of Ingot's");
  }
}

void write_bytes(const std::filesystem::path& file, const nb::bytes& contents) {
  const std::string_view bytes(contents.c_str(), contents.size());
  const Unlocked unlocked;
  write_file(file, bytes);
}

}  // namespace

nb::object to_exception(const std::exception_ptr& thrown) {
  try {
    std::rethrow_exception(thrown);
  } catch (const std::exception& error) {
    return nb::module_::import_("ingot._errors").attr(class_name(error))(to_str(error.what()));
  }
}

nb::object numpy_dtype(DType type) {
  return nb::module_::import_("ingot._arrays").attr("dtype_named")(to_string(type));
}

nb::tuple to_tuple(const Extents& sizes) { return nb::tuple(nb::cast(sizes)); }

nb::str to_str(std::string_view bytes) {
  PyObject* text = PyUnicode_DecodeUTF8(bytes.data(), std::ssize(bytes), "backslashreplace");
  if (text == nullptr) throw nb::python_error();
  return nb::steal<nb::str>(text);
}

NB_MODULE(_core, module) {
  nb::set_leak_warnings(false);  // Other libraries may hold lent tensors until the process ends.
  nb::register_exception_translator(translate, nb::module_::import_("ingot._errors").release().ptr());
  wait_for_threads_at_exit();
  bind_tensor(module);
  bind_program(module);
  bind_options(module);
  bind_compile(module);
  bind_quantize(module);
  bind_linalg(module);
  bind_migraphx(module);
  bind_migraphx_program(module);
  bind_build(module);
  bind_serving(module);
  bind_llm(module);
  module.def("describe_target", describe_target, "target"_a = "auto", "device"_a = 0,
             nb::call_guard<Unlocked>(),
             "The name of the device that a target would run on. Raises a DeviceError if there is none.");
  module.def("supported_operators", supported_operators, "Every operator that Ingot compiles, sorted.");
  module.def("add_library_folder", [](const nb::bytes& folder) { add_library_folder(folder.c_str()); });
  module.def("write_file", write_bytes);
  module.def("route_log", [](bool to_python) { set_log_sink(to_python ? log_to_python : nullptr); });
}

}  // namespace ingot::python
