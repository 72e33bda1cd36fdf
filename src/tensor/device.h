#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "ingot/tensor.h"

namespace ingot {

/// A driver's handle for an ordered queue of device work. Zero is the driver's default stream.
using Stream = std::uintptr_t;

/// A GPU, as far as tensors are concerned. Safe from many threads.
class Device {
 public:
  virtual ~Device() = default;

  /// The target's name, such as "cuda".
  virtual std::string platform() const = 0;
  virtual int ordinal() const = 0;

  /// A dense tensor in pinned or device memory, aligned to 256 bytes and usable by work queued on `stream`.
  /// Device memory is recycled in that stream's order. Throws an OutOfMemoryError.
  virtual Tensor allocate(DType dtype, const Extents& shape, Memory memory, Stream stream) = 0;

  /// Queues a copy between tensors of one type and shape and any strides, at least one of them on this
  /// device. Pageable host memory has been read, or written, when this returns.
  virtual void copy(const Tensor& from, const Tensor& to, Stream stream) = 0;

  /// Waits for the work queued on `stream`.
  virtual void synchronize(Stream stream) = 0;
};

}  // namespace ingot
