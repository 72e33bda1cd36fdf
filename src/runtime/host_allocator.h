#pragma once

#include <memory>

#include "ingot/tensor.h"

namespace ingot::runtime {

/// Allocates host tensors from the memory of earlier ones, since the system clears every page that it hands
/// out anew. Idle memory is freed before any more is taken, so the peak is no higher than without it.
class CachingHostAllocator {
 public:
  CachingHostAllocator();

  /// As `Tensor::empty`. Any thread may call it, and the tensor may outlive the allocator.
  Tensor allocate(DType dtype, Extents shape) const;

 private:
  class Shelf;
  std::shared_ptr<Shelf> shelf_;
};

}  // namespace ingot::runtime
