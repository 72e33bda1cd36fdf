#pragma once

#include <vector>

#include "ingot/tensor.h"

namespace ingot {

/// Moves the large ones among these dense host tensors to a nameless file in the cache folder, and maps them
/// read-only from there. Then they take memory only while they are read, and the system can take that back.
/// Tensors that share their memory stay, as do all if they are few or the folder has no room.
void spool(const std::vector<Tensor*>& tensors);

/// The same elements. If they are spooled, their pages leave the process once the result is dropped.
Tensor leased(const Tensor& tensor);
bool is_leased(const Tensor& tensor);

}  // namespace ingot
