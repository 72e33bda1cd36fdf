#pragma once

#include <nanobind/nanobind.h>

#include <exception>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "dlpack_abi.h"
#include "gil.h"
#include "ingot/device.h"
#include "ingot/error.h"
#include "ingot/program.h"

namespace ingot::python {

namespace nb = nanobind;

/// A driver's handle.
using Stream = std::uintptr_t;

/// Python's ingot.Tensor.
struct Array {
  Tensor tensor;
};

/// One call that borrows arrays, as DLPack sees it. Work that it then queues on `stream` follows what their
/// libraries have queued, at the cost of one event for each library, however many arrays there are.
struct Consumer {
  /// A library's current stream on one device.
  struct Producer {
    const dlpack::ExchangeTable* library;
    dlpack::Place place;
    std::shared_ptr<Device> device;
    /// Nothing while it has yet to be followed.
    std::optional<StreamRelation> relation;
  };

  /// For when Python code may have queued more work since.
  void forget_order() {
    for (Producer& producer : producers) producer.relation.reset();
  }
  /// For a later call with the same arrays: makes its stream follow what their libraries have queued since.
  void follow_again(Stream later) const;

  Stream stream = 0;
  /// Whether there will be such calls, on streams that are not known yet.
  bool keeps_arrays = false;
  std::vector<Producer> producers;
};

/// What a borrowed array is needed for.
struct Use {
  /// For errors: "input" and "x".
  std::string_view role;
  std::string_view name;
  /// Null for a lone array that is used on the default stream.
  Consumer* consumer = nullptr;
  bool writes = false;
};

/// A tensor over the memory of any array, which it keeps alive. Throws an InputError.
Tensor borrow(nb::handle object, const Use& use);

/// An owner that any thread may drop, with or without the GIL: `release(resource)` runs with it, at once or
/// soon after. Dropping never waits for the GIL, so it is safe under a lock.
std::shared_ptr<void> python_owner(void* resource, void (*release)(void*));
/// Releases what has been dropped without the GIL so far.
void release_dropped_owners();

/// `open_device`, remembered.
const std::shared_ptr<Device>& device_of(const std::string& platform, int ordinal);

/// The struct module's format for the type, or null if it has none.
const char* buffer_format(DType type);
nb::object numpy_dtype(DType type);
nb::tuple to_tuple(const Extents& sizes);
/// Text from a model need not be valid UTF-8.
nb::str to_str(std::string_view bytes);
/// A list of ingot.ValueInfo.
nb::list describe(const std::vector<ValueInfo>& values);

/// A mapping of arrays as a request.
Inputs read_inputs(nb::handle mapping, Consumer* consumer = nullptr);
nb::dict to_dict(Outputs outputs);
std::optional<State> read_state(nb::handle state);
/// Python's exception for one of C++.
nb::object to_exception(const std::exception_ptr& thrown);
/// The keyword arguments of ingot.compile or ingot.quantize, which must outlive the callbacks in the result.
Options read_options(const nb::dict& keywords);
std::shared_ptr<const Quantization> read_quantization(const nb::dict& keywords);

void bind_tensor(nb::module_& module);
void bind_options(nb::module_& module);
void bind_compile(nb::module_& module);
void bind_program(nb::module_& module);
void bind_quantize(nb::module_& module);
void bind_linalg(nb::module_& module);
void bind_migraphx(nb::module_& module);
void bind_migraphx_program(nb::module_& module);
void bind_build(nb::module_& module);
void bind_llm(nb::module_& module);
void bind_serving(nb::module_& module);

}  // namespace ingot::python
