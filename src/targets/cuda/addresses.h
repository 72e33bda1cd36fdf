#pragma once

#include "ingot/tensor.h"

namespace ingot::cuda {

/// The kind of memory at any address. Throws an InputError if it belongs to a GPU other than `ordinal`.
Memory memory_at(const void* address, int ordinal);

}  // namespace ingot::cuda
