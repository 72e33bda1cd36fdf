#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "ingot/dtype.h"

namespace ingot {

class Device;

using Extents = std::vector<std::int64_t>;

enum class Memory : std::uint8_t { host, pinned, device };

/// A strided array that keeps its memory alive and knows where that memory is. Copies share the elements.
class Tensor {
 public:
  /// Holds nothing: `defined()` is false.
  Tensor() = default;

  /// Wraps memory that `owner` keeps alive. Strides count elements; none means row-major.
  /// `device` is needed for `Memory::device`.
  Tensor(DType dtype, Extents shape, Extents strides, void* data, std::shared_ptr<void> owner,
         Memory memory = Memory::host, std::shared_ptr<Device> device = nullptr);

  /// A row-major host tensor whose elements are not initialised.
  static Tensor empty(DType dtype, Extents shape);
  static Tensor zeros(DType dtype, Extents shape);
  /// A host tensor of `values`, rounded to `dtype`.
  static Tensor from_doubles(DType dtype, Extents shape, std::span<const double> values);
  static Tensor from_integers(DType dtype, Extents shape, std::span<const std::int64_t> values);

  bool defined() const { return owner_ != nullptr; }
  DType dtype() const { return dtype_; }
  const Extents& shape() const { return shape_; }
  const Extents& strides() const { return strides_; }
  int rank() const { return static_cast<int>(shape_.size()); }
  std::int64_t elements() const { return elements_; }
  /// The size of the elements when dense.
  std::int64_t bytes() const { return elements_ * static_cast<std::int64_t>(size_of(dtype_)); }
  /// True when row-major without gaps.
  bool is_dense() const;

  Memory memory() const { return memory_; }
  bool on_host() const { return memory_ != Memory::device; }
  const std::shared_ptr<Device>& device() const { return device_; }
  const std::shared_ptr<void>& owner() const { return owner_; }
  /// The address of the first element.
  void* data() const { return data_; }
  template <class T>
  T* data_as() const {
    return static_cast<T*>(data_);
  }

  /// The same memory under another shape and strides, starting `offset` elements further on.
  Tensor strided(Extents shape, Extents strides, std::int64_t offset = 0) const;
  Tensor transposed(std::span<const int> permutation) const;
  /// Shares the elements when dense, and otherwise copies them first.
  Tensor reshaped(Extents shape) const;
  /// This tensor if it is dense, and otherwise a dense copy in the same place.
  Tensor dense() const;
  /// This tensor if it is on the host, and otherwise a dense host copy.
  Tensor to_host() const;
  /// A dense host tensor of `dtype`, converted as by a non-saturating ONNX Cast. May share this one's memory.
  Tensor cast(DType dtype) const;

  /// The elements in row-major order.
  std::vector<double> to_doubles() const;
  std::vector<std::int64_t> to_integers() const;

 private:
  DType dtype_ = DType::f32;
  Memory memory_ = Memory::host;
  std::int64_t elements_ = 0;
  Extents shape_;
  Extents strides_;
  void* data_ = nullptr;
  std::shared_ptr<void> owner_;
  std::shared_ptr<Device> device_;
};

/// Copies between tensors of one type and shape, wherever each lives, and waits for the copy.
void copy(const Tensor& from, const Tensor& to);

Extents row_major_strides(const Extents& shape);

/// The type and shape: "float32[2, 3]".
std::string to_string(const Tensor& tensor);

}  // namespace ingot
