#pragma once

#include "ingot/tensor.h"

namespace ingot {

/// Copies between host tensors of one type and shape and any strides, on many threads when they are large.
void copy_on_host(const Tensor& from, const Tensor& to);

}  // namespace ingot
