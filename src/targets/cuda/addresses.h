#pragma once

#include "ingot/tensor.h"

namespace ingot::cuda {

/// The kind of memory at any address. Throws an InputError if it belongs to a GPU other than `ordinal`.
Memory memory_at(const void* address, int ordinal);

/// That of the thread's context, or 0 if it has none.
int current_device();

/// In bytes, on the thread's GPU.
std::int64_t free_memory();

}  // namespace ingot::cuda
