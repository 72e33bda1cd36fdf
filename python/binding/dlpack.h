#pragma once

#include <cstdint>

#include "binding.h"

/// The DLPack protocol, version 1.3, in both directions.
namespace ingot::python::dlpack {

/// Borrows through the table of C functions that the object's type may offer, which runs no Python code.
/// Gives nothing if there is no table.
std::optional<Tensor> borrow_directly(nb::handle object, const Use& use);
/// Borrows through `__dlpack__`.
Tensor borrow_capsule(nb::handle object, const Use& use);

/// `__dlpack_device__`.
nb::tuple place_of(const Array& array);
/// `__dlpack__`.
nb::object lend(const Array& array, nb::handle stream, nb::handle max_version, nb::handle place,
                nb::handle copy);

}  // namespace ingot::python::dlpack
