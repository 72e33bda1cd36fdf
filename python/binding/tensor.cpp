#include <fmt/core.h>
#include <nanobind/stl/string.h>

#include "binding.h"
#include "dlpack.h"

namespace ingot::python {
namespace {

using namespace nb::literals;

std::string place_name(const Tensor& tensor) {
  if (tensor.on_host()) return "cpu";
  const DeviceId id = id_of(*tensor.device());
  return fmt::format("{}:{}", id.target, id.ordinal);
}

void fill_buffer(const Array& array, Py_buffer& view, int flags) {
  const Tensor& tensor = array.tensor;
  if (!tensor.on_host())
    throw InputError(fmt::format("the Tensor is on {}: call to_host() first", place_name(tensor)));
  const char* format = buffer_format(tensor.dtype());
  if (format == nullptr)
    throw InputError(fmt::format("{} has no buffer format: use numpy.asarray", to_string(tensor.dtype())));

  const auto item_size = static_cast<Py_ssize_t>(size_of(tensor.dtype()));
  auto byte_strides = std::make_unique<Extents>(tensor.strides());
  for (std::int64_t& stride : *byte_strides) stride *= item_size;
  view = {.buf = tensor.data(),
          .len = tensor.bytes(),
          .itemsize = item_size,
          .ndim = tensor.rank(),
          .format = (flags & PyBUF_FORMAT) != 0 ? const_cast<char*>(format) : nullptr,
          .shape = const_cast<Py_ssize_t*>(tensor.shape().data()),
          .strides = byte_strides->data()};

  const auto asks = [flags](int request) { return (flags & request) == request; };
  const char order = asks(PyBUF_F_CONTIGUOUS) ? 'F' : asks(PyBUF_ANY_CONTIGUOUS) ? 'A' : 'C';
  const bool needs_order = order != 'C' || asks(PyBUF_C_CONTIGUOUS) || !asks(PyBUF_STRIDES);
  if (needs_order && PyBuffer_IsContiguous(&view, order) == 0)
    throw InputError("the Tensor is not contiguous in the order that was asked for");
  if (!asks(PyBUF_STRIDES)) view.strides = nullptr;
  if (!asks(PyBUF_ND)) {
    view.shape = nullptr;
    view.ndim = 1;
  }
  view.internal = byte_strides.release();
}

int get_buffer(PyObject* self, Py_buffer* view, int flags) {
  try {
    fill_buffer(nb::cast<const Array&>(nb::handle(self)), *view, flags);
    view->obj = Py_NewRef(self);
    return 0;
  } catch (const std::exception& error) {
    view->obj = nullptr;
    PyErr_SetString(PyExc_BufferError, error.what());
    return -1;
  }
}

void release_buffer(PyObject* /*self*/, Py_buffer* view) { delete static_cast<Extents*>(view->internal); }

nb::object to_numpy(const Array& array, nb::handle dtype, nb::handle copy) {
  const Tensor& tensor = array.tensor;
  if (!tensor.on_host())
    throw InputError(fmt::format("the Tensor is on {}, but NumPy needs it on the host: call to_host() first",
                                 place_name(tensor)));
  const DType bits = size_of(tensor.dtype()) == 2 ? DType::u16 : DType::u8;
  const Tensor exposed(buffer_format(tensor.dtype()) != nullptr ? tensor.dtype() : bits, tensor.shape(),
                       tensor.strides(), tensor.data(), tensor.owner());
  return nb::module_::import_("ingot._arrays")
      .attr("view")(Array{exposed}, numpy_dtype(tensor.dtype()), dtype, copy);
}

Array to_host(const Array& array) {
  const Unlocked unlocked;
  return {array.tensor.to_host()};
}

Array to_device(nb::handle object, const std::string& target, int ordinal) {
  const Tensor source = borrow(object, {.role = "argument", .name = "array"});
  const std::shared_ptr<Device>& device = device_of(target, ordinal);
  const Unlocked unlocked;
  const Tensor result = device ? allocate_tensor(*device, source.dtype(), source.shape())
                               : Tensor::empty(source.dtype(), source.shape());
  copy(source.device() == device ? source : source.to_host(), result);
  return {result};
}

}  // namespace

const char* buffer_format(DType type) {
  switch (type) {
    case DType::f16: return "e";
    case DType::f32: return "f";
    case DType::f64: return "d";
    case DType::i8: return "b";
    case DType::i16: return "h";
    case DType::i32: return "i";
    case DType::i64: return "l";
    case DType::u8: return "B";
    case DType::u16: return "H";
    case DType::u32: return "I";
    case DType::u64: return "L";
    case DType::boolean: return "?";
    default: return nullptr;
  }
}

void bind_tensor(nb::module_& module) {
  static const PyType_Slot slots[] = {{Py_bf_getbuffer, reinterpret_cast<void*>(get_buffer)},
                                      {Py_bf_releasebuffer, reinterpret_cast<void*>(release_buffer)},
                                      {0, nullptr}};
  nb::class_<Array>(module, "Tensor", nb::type_slots(slots),
                    "An array on the host or a GPU, for numpy.asarray, memoryview or any from_dlpack.")
      .def_prop_ro("shape", [](const Array& self) { return to_tuple(self.tensor.shape()); })
      .def_prop_ro("dtype", [](const Array& self) { return numpy_dtype(self.tensor.dtype()); })
      .def_prop_ro("device", [](const Array& self) { return place_name(self.tensor); })
      .def("to_host", to_host, "The same elements if they are on the host, and otherwise a copy there.")
      .def("__array__", to_numpy, "dtype"_a = nb::none(), "copy"_a = nb::none())
      .def("__dlpack__", dlpack::lend, nb::kw_only(), "stream"_a = nb::none(), "max_version"_a = nb::none(),
           "dl_device"_a = nb::none(), "copy"_a = nb::none())
      .def("__dlpack_device__", dlpack::place_of)
      .def("__repr__",
           [](const Array& self) {
             return fmt::format("<ingot.Tensor {} on {}>", to_string(self.tensor), place_name(self.tensor));
           })
      .attr("__module__") = "ingot";
  module.def("to_device", to_device, "array"_a.none(), "target"_a = "auto", "device"_a = 0,
             "A dense copy of any array, in the memory that a target computes in.");
}

}  // namespace ingot::python
