#pragma once

#include <span>

#include "tensor/device.h"

namespace ingot::runtime {

/// What one op::Update has overwritten.
struct Overwritten {
  Tensor target;
  Tensor rows;
  Tensor replaced;
};

/// Puts the rows back, the last entry's first, and waits. The Updates must have finished, or be on `stream`.
void undo(std::span<const Overwritten> log, Stream stream);

}  // namespace ingot::runtime
