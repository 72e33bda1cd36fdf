#include "ingot/tensor.h"

#include <sys/mman.h>

#include <cstdlib>
#include <cstring>

#include "base/check.h"
#include "base/elements.h"
#include "base/parallel.h"
#include "tensor/device.h"
#include "tensor/strided_copy.h"

namespace ingot {
namespace {

std::int64_t count_elements(const Extents& shape) {
  std::int64_t count = 1;
  for (const std::int64_t size : shape) {
    if (size < 0) fail<ModelError>("the shape {} has a negative size", shape);
    count = checked_mul(count, size);
  }
  return count;
}

std::shared_ptr<void> allocate_on_host(std::int64_t bytes) {
  constexpr std::int64_t cache_line = 64;
  // Large blocks are mapped directly: they return to the system when freed, and huge pages fault in faster.
  constexpr std::int64_t mapped_from = 4 << 20;
  if (bytes >= mapped_from) {
    void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (data != MAP_FAILED) {
      madvise(data, bytes, MADV_HUGEPAGE);
      return {data, [bytes](void* mapping) { munmap(mapping, bytes); }};
    }
  } else if (void* data = std::aligned_alloc(cache_line, round_up(bytes + 1, cache_line))) {
    return {data, std::free};
  }
  fail<OutOfMemoryError>("cannot allocate {} bytes of host memory", bytes);
}

}  // namespace

Tensor::Tensor(DType dtype, Extents shape, Extents strides, void* data, std::shared_ptr<void> owner,
               Memory memory, std::shared_ptr<Device> device)
    : dtype_(dtype),
      memory_(memory),
      elements_(count_elements(shape)),
      shape_(std::move(shape)),
      strides_(strides.empty() ? row_major_strides(shape_) : std::move(strides)),
      data_(data),
      owner_(owner ? std::move(owner) : std::make_shared<char>()),
      device_(std::move(device)) {
  if (strides_.size() != shape_.size())
    fail<InputError>("the shape {} cannot have the strides {}", shape_, strides_);
  if (memory == Memory::device && !device_) fail<InputError>("a tensor in device memory needs its device");
  checked_mul(elements_, static_cast<std::int64_t>(size_of(dtype)));
}

Tensor Tensor::empty(DType dtype, Extents shape) {
  auto owner =
      allocate_on_host(checked_mul(count_elements(shape), static_cast<std::int64_t>(size_of(dtype))));
  void* data = owner.get();
  return {dtype, std::move(shape), {}, data, std::move(owner)};
}

Tensor Tensor::zeros(DType dtype, Extents shape) {
  Tensor tensor = empty(dtype, std::move(shape));
  std::memset(tensor.data(), 0, tensor.bytes());
  return tensor;
}

Tensor Tensor::from_doubles(DType dtype, Extents shape, std::span<const double> values) {
  Tensor tensor = empty(dtype, std::move(shape));
  if (tensor.elements() != std::ssize(values))
    fail<InputError>("{} values cannot fill {}", values.size(), tensor);
  convert_elements(DType::f64, values.data(), dtype, tensor.data(), tensor.elements());
  return tensor;
}

Tensor Tensor::from_integers(DType dtype, Extents shape, std::span<const std::int64_t> values) {
  Tensor tensor = empty(dtype, std::move(shape));
  if (tensor.elements() != std::ssize(values))
    fail<InputError>("{} values cannot fill {}", values.size(), tensor);
  convert_elements(DType::i64, values.data(), dtype, tensor.data(), tensor.elements());
  return tensor;
}

bool Tensor::is_dense() const {
  std::int64_t expected = 1;
  for (int axis = rank() - 1; axis >= 0 && elements_ > 0; --axis) {
    if (shape_[axis] != 1 && strides_[axis] != expected) return false;
    expected *= shape_[axis];
  }
  return true;
}

Tensor Tensor::strided(Extents shape, Extents strides, std::int64_t offset) const {
  char* first = data_as<char>() + offset * static_cast<std::int64_t>(size_of(dtype_));
  return {dtype_, std::move(shape), std::move(strides), first, owner_, memory_, device_};
}

Tensor Tensor::transposed(std::span<const int> permutation) const {
  INGOT_CHECK(std::ssize(permutation) == rank());
  Extents shape;
  Extents strides;
  for (const int axis : permutation) {
    shape.push_back(shape_.at(axis));
    strides.push_back(strides_.at(axis));
  }
  return strided(std::move(shape), std::move(strides));
}

Tensor Tensor::reshaped(Extents shape) const {
  if (count_elements(shape) != elements_) fail<InputError>("cannot reshape {} to {}", *this, shape);
  return dense().strided(std::move(shape), {});
}

Tensor Tensor::dense() const {
  if (is_dense()) return *this;
  Tensor result = on_host() ? empty(dtype_, shape_) : device_->allocate(dtype_, shape_, Memory::device, 0);
  copy(*this, result);
  return result;
}

Tensor Tensor::to_host() const {
  if (on_host()) return *this;
  Tensor result = empty(dtype_, shape_);
  copy(*this, result);
  return result;
}

Tensor Tensor::cast(DType dtype) const {
  Tensor source = to_host().dense();
  if (dtype == dtype_) return source;
  Tensor result = empty(dtype, shape_);
  parallel_for(elements_, 1 << 16, [&](std::int64_t begin, std::int64_t end) {
    convert_elements(dtype_, source.data_as<char>() + begin * size_of(dtype_), dtype,
                     result.data_as<char>() + begin * size_of(dtype), end - begin);
  });
  return result;
}

std::vector<double> Tensor::to_doubles() const {
  std::vector<double> values(elements_);
  convert_elements(dtype_, to_host().dense().data(), DType::f64, values.data(), elements_);
  return values;
}

std::vector<std::int64_t> Tensor::to_integers() const {
  std::vector<std::int64_t> values(elements_);
  convert_elements(dtype_, to_host().dense().data(), DType::i64, values.data(), elements_);
  return values;
}

void copy(const Tensor& from, const Tensor& to) {
  if (from.dtype() != to.dtype() || from.shape() != to.shape())
    fail<InputError>("cannot copy {} to {}", from, to);
  if (from.on_host() && to.on_host()) return copy_on_host(from, to);
  Device& device = from.on_host() ? *to.device() : *from.device();
  device.copy(from, to, 0);
  device.synchronize(0);
}

Extents row_major_strides(const Extents& shape) {
  Extents strides(shape.size(), 1);
  for (auto axis = std::ssize(shape) - 1; axis > 0; --axis) {
    strides[axis - 1] = checked_mul(strides[axis], std::max<std::int64_t>(shape[axis], 1));
  }
  return strides;
}

std::string to_string(const Tensor& tensor) { return text("{}{}", tensor.dtype(), tensor.shape()); }

}  // namespace ingot
