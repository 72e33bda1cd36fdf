// What ingot.migraphx needs beyond the public API: raw memory, and the buffer protocol.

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

/// A base class that gives the buffer protocol to a class with `_exported`, which before Python 3.12 only an
/// extension can do.
void add_exporter(nb::module_& module) {
  const getbufferproc get_buffer = [](PyObject* self, Py_buffer* view, int flags) {
    view->obj = nullptr;
    const nb::object array = nb::steal(PyObject_CallMethod(self, "_exported", nullptr));
    return array.is_valid() ? PyObject_GetBuffer(array.ptr(), view, flags) : -1;
  };
  PyType_Slot slots[] = {{Py_bf_getbuffer, reinterpret_cast<void*>(get_buffer)}, {0, nullptr}};
  PyType_Spec spec = {"ingot._core.Exporter", 0, 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots};
  module.attr("Exporter") = nb::steal(PyType_FromSpec(&spec));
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
  add_exporter(module);
}

}  // namespace ingot::python
