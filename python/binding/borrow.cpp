#include <fmt/core.h>

#include <atomic>
#include <map>
#include <mutex>
#include <vector>

#include "binding.h"
#include "dlpack.h"
#include "ingot/program.h"

namespace ingot::python {
namespace {

struct DroppedOwners {
  std::mutex mutex;
  std::vector<std::pair<void*, void (*)(void*)>> list;
  std::atomic<bool> any = false;
};

DroppedOwners& dropped_owners() {
  static auto* owners = new DroppedOwners;  // Threads may outlive static destructors.
  return *owners;
}

void drop(void* resource, void (*release)(void*)) {
  if (Py_IsInitialized() == 0) return;
  if (PyGILState_Check() != 0) return release(resource);
  DroppedOwners& dropped = dropped_owners();
  const std::lock_guard lock(dropped.mutex);
  dropped.list.emplace_back(resource, release);
  if (!dropped.any.exchange(true)) {
    Py_AddPendingCall([](void*) { return release_dropped_owners(), 0; }, nullptr);
  }
}

/// Nothing unless the format is one number in the machine's byte order.
std::optional<DType> dtype_of_format(std::string_view format, Py_ssize_t item_size) {
  if (format.size() == 2 && std::string_view("@=<").find(format[0]) != format.npos) format.remove_prefix(1);
  if (format == "q" || format == "n" || format == "l") format = item_size == 8 ? "l" : "i";
  if (format == "Q" || format == "N" || format == "L") format = item_size == 8 ? "L" : "I";
  for (const DType type : {DType::f32, DType::i64, DType::f16, DType::f64, DType::i32, DType::i16, DType::i8,
                           DType::u64, DType::u32, DType::u16, DType::u8, DType::boolean}) {
    if (format == buffer_format(type)) return type;
  }
  return std::nullopt;
}

/// Nothing unless the object has a buffer of whole, aligned elements of a type that Ingot knows.
/// `dtype` stands in for the format, which the types of ml_dtypes lack.
std::optional<Tensor> borrow_buffer(nb::handle object, const Use& use, std::optional<DType> dtype = {}) {
  if (PyObject_CheckBuffer(object.ptr()) == 0) return std::nullopt;
  auto request = std::make_unique<Py_buffer>();
  if (PyObject_GetBuffer(object.ptr(), request.get(), dtype ? PyBUF_STRIDES : PyBUF_RECORDS_RO) != 0) {
    PyErr_Clear();
    return std::nullopt;
  }
  const Py_buffer& view = *request;
  auto owner = python_owner(request.release(), [](void* resource) {
    const std::unique_ptr<Py_buffer> ended(static_cast<Py_buffer*>(resource));
    PyBuffer_Release(ended.get());
  });
  if (use.writes && view.readonly != 0)
    throw InputError(fmt::format("{} '{}' is read-only, but must be writable", use.role, use.name));
  if (!dtype) dtype = dtype_of_format(view.format != nullptr ? view.format : "B", view.itemsize);
  if (!dtype || reinterpret_cast<std::uintptr_t>(view.buf) % view.itemsize != 0) return std::nullopt;

  Extents strides;
  if (view.strides != nullptr) strides.assign(view.strides, view.strides + view.ndim);
  for (std::int64_t& stride : strides) {
    if (stride % view.itemsize != 0) return std::nullopt;
    stride /= view.itemsize;
  }
  return Tensor(*dtype, Extents(view.shape, view.shape + view.ndim), std::move(strides), view.buf,
                std::move(owner));
}

/// For the types of ml_dtypes, and for a foreign byte order or misaligned elements, which need a copy.
Tensor borrow_through_numpy(nb::handle object, const Use& use) {
  const nb::object array = nb::module_::import_("ingot._arrays").attr("natural")(object);
  const nb::str name(nb::module_::import_("ingot._arrays").attr("dtype_name")(array.attr("dtype")));
  const std::optional<DType> dtype = dtype_from_name(name.c_str());
  if (!dtype)
    throw InputError(
        fmt::format("{} '{}' has elements of type {}, which Ingot lacks", use.role, use.name, name.c_str()));
  if (use.writes && !array.is(object))
    throw InputError(fmt::format("{} '{}' must be an array with aligned elements in the machine's byte order",
                                 use.role, use.name));
  return borrow_buffer(array, use, dtype).value();
}

/// PyTorch may keep a negation as a flag, which DLPack does not carry.
bool is_lazily_negated(nb::handle object) {
  static const nb::handle name = PyUnicode_InternFromString("is_neg");
  const nb::object is_neg = nb::getattr(object, name, nb::none());
  return !is_neg.is_none() && is_neg().is(nb::handle(Py_True));
}

Tensor borrow_foreign(nb::handle object, const Use& use) {
  if (auto tensor = borrow_buffer(object, use)) return *std::move(tensor);
  if (is_lazily_negated(object)) {
    if (use.writes)
      throw InputError(
          fmt::format("{} '{}' is a lazily negated view, which cannot be written", use.role, use.name));
    if (use.consumer != nullptr) use.consumer->forget_order();  // The negation is new work to follow.
    return borrow_foreign(object.attr("resolve_neg")(), use);
  }
  if (auto tensor = dlpack::borrow_directly(object, use)) return *std::move(tensor);
  if (nb::hasattr(object, "__array_interface__")) return borrow_through_numpy(object, use);
  if (nb::hasattr(object, "__dlpack__")) return dlpack::borrow_capsule(object, use);
  if (PyObject_CheckBuffer(object.ptr()) != 0 || nb::hasattr(object, "__array__"))
    return borrow_through_numpy(object, use);
  throw InputError(
      fmt::format("{} '{}' is of type {}, but must be an array with the buffer protocol or DLPack", use.role,
                  use.name, nb::inst_name(object).c_str()));
}

}  // namespace

std::shared_ptr<void> python_owner(void* resource, void (*release)(void*)) {
  return {resource, [release](void* dropped) { drop(dropped, release); }};
}

void release_dropped_owners() {
  DroppedOwners& dropped = dropped_owners();
  if (!dropped.any) return;
  std::unique_lock lock(dropped.mutex);
  const auto list = std::exchange(dropped.list, {});
  dropped.any = false;
  lock.unlock();
  for (const auto& [resource, release] : list) release(resource);
}

const std::shared_ptr<Device>& device_of(const std::string& platform, int ordinal) {
  // Guarded by the GIL, and never destroyed: at exit the driver may have gone first.
  static auto* devices = new std::map<std::pair<std::string, int>, std::shared_ptr<Device>>;
  const auto found = devices->find({platform, ordinal});
  if (found != devices->end()) return found->second;
  std::shared_ptr<Device> device;
  {
    const Unlocked unlocked;
    device = open_device(platform, ordinal);
  }
  return devices->try_emplace({platform, ordinal}, std::move(device)).first->second;
}

Tensor borrow(nb::handle object, const Use& use) {
  if (nb::isinstance<Array>(object)) return nb::cast<const Array&>(object).tensor;
  try {
    return borrow_foreign(object, use);
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
    const std::string cause = nb::str(error.value()).c_str();  // PyTorch's goes on with a C++ backtrace.
    throw InputError(fmt::format("{} '{}', of type {}, does not share its memory: {}", use.role, use.name,
                                 nb::inst_name(object).c_str(), cause.substr(0, cause.find('\n'))));
  }
}

}  // namespace ingot::python
