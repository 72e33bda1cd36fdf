#include "opt/weights.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstring>
#include <numeric>

#include "base/elements.h"
#include "base/parallel.h"

namespace ingot::opt {
namespace {

constexpr std::int32_t magnitude_bits = 0x7fffffff;
constexpr std::int32_t infinity_bits = 0x7f800000;
/// Elements that stay in the first-level cache between two loops over them.
constexpr std::int64_t block_size = 2048;

/// The order in which a tensor's axes lie in memory, outermost first.
class MemoryOrder {
 public:
  explicit MemoryOrder(const Tensor& tensor) : axes_(tensor.rank()), positions_(tensor.rank()) {
    std::iota(axes_.begin(), axes_.end(), 0);
    if (!tensor.is_dense()) {
      std::ranges::stable_sort(axes_, std::greater(),
                               [&](int axis) { return std::abs(tensor.strides()[axis]); });
    }
    for (int i = 0; i < tensor.rank(); ++i) positions_[axes_[i]] = i;
  }

  /// The tensor's elements without gaps in this order, which mostly takes no copy.
  Tensor packed(const Tensor& tensor) const { return restored(tensor.transposed(axes_).dense()); }

  Tensor empty(DType dtype, const Extents& shape) const {
    Extents stored;
    for (const int axis : axes_) stored.push_back(shape[axis]);
    return restored(Tensor::empty(dtype, stored));
  }

 private:
  Tensor restored(const Tensor& stored) const { return stored.transposed(positions_); }

  std::vector<int> axes_;
  std::vector<int> positions_;
};

/// Calls `body(source, destination, first, count)` on blocks of two packed tensors, on many threads.
template <class Body>
void for_blocks(const Tensor& from, const Tensor& to, Body body) {
  constexpr std::int64_t grain = 32 * block_size;
  parallel_for(from.elements(), grain, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t first = begin; first < end; first += block_size) {
      body(from.data_as<char>() + first * size_of(from.dtype()),
           to.data_as<char>() + first * size_of(to.dtype()), first, std::min(block_size, end - first));
    }
  });
}

bool repeats_along(const Tensor& packed, int axis) {
  const auto size = static_cast<std::int64_t>(size_of(packed.dtype()));
  const std::int64_t step = packed.strides()[axis] * size;
  const std::int64_t span = step * packed.shape()[axis];
  for (std::int64_t offset = 0; offset < packed.bytes(); offset += span) {
    const char* first = packed.data_as<char>() + offset;
    if (std::memcmp(first, first + step, span - step) != 0) return false;
  }
  return true;
}

}  // namespace

Tensor converted(const Tensor& tensor, DType to) {
  const MemoryOrder order(tensor);
  Tensor result = order.empty(to, tensor.shape());
  for_blocks(order.packed(tensor), result,
             [&](const char* source, char* destination, auto, std::int64_t count) {
               convert_elements(tensor.dtype(), source, to, destination, count);
             });
  return result;
}

Tensor clamped_to(const Tensor& tensor, DType to) {
  const auto limit = std::bit_cast<std::int32_t>(static_cast<float>(largest_value(to)));
  const MemoryOrder order(tensor);
  Tensor result = order.empty(to, tensor.shape());
  for_blocks(order.packed(tensor), result,
             [&](const char* source, char* destination, auto, std::int64_t count) {
               std::int32_t block[block_size];
               std::memcpy(block, source, count * sizeof(float));
               for (std::int64_t i = 0; i < count; ++i) {
                 const std::int32_t magnitude = block[i] & magnitude_bits;
                 block[i] -= magnitude > limit && magnitude < infinity_bits ? magnitude - limit : 0;
               }
               convert_elements(DType::f32, block, to, destination, count);
             });
  return result;
}

Tensor concatenated(std::span<const Tensor> parts, int axis) {
  Extents shape = parts[0].shape();
  for (const Tensor& part : parts.subspan(1)) shape[axis] += part.shape()[axis];
  Tensor result = MemoryOrder(parts[0]).empty(parts[0].dtype(), shape);
  std::int64_t start = 0;
  for (const Tensor& part : parts) {
    copy(part, result.strided(part.shape(), result.strides(), start * result.strides()[axis]));
    start += part.shape()[axis];
  }
  return result;
}

std::optional<Tensor> scaled(const Tensor& tensor, int axis, std::span<const double> factors) {
  const DType dtype = tensor.dtype();
  const MemoryOrder order(tensor);
  const Tensor result = order.empty(dtype, tensor.shape());
  const std::int64_t run = result.strides()[axis];
  const double limit = largest_value(dtype);
  std::atomic<bool> overflows = false;
  for_blocks(order.packed(tensor), result,
             [&](const char* source, char* destination, std::int64_t first, std::int64_t count) {
               float block[block_size];
               convert_elements(dtype, source, DType::f32, block, count);
               std::size_t position = first / run % factors.size();
               bool fits = true;
               for (std::int64_t i = 0, left = run - first % run; i < count; ++i) {
                 const double product = block[i] * factors[position];
                 fits &= std::abs(product) <= limit;
                 block[i] = static_cast<float>(product);
                 if (--left > 0) continue;
                 left = run;
                 if (++position == factors.size()) position = 0;
               }
               if (!fits) overflows = true;
               convert_elements(DType::f32, block, dtype, destination, count);
             });
  return overflows ? std::nullopt : std::optional(result);
}

double largest_magnitude(const Tensor& tensor) {
  const Tensor packed = MemoryOrder(tensor).packed(tensor);
  std::int32_t largest = 0;
  for (std::int64_t i = 0, count = packed.elements(); i < count; ++i) {
    std::int32_t bits = 0;
    std::memcpy(&bits, packed.data_as<char>() + i * sizeof(bits), sizeof(bits));
    bits &= magnitude_bits;
    largest = std::max(largest, bits < infinity_bits ? bits : 0);
  }
  return std::bit_cast<float>(largest);
}

Tensor without_repeats(const Tensor& tensor) {
  if (tensor.elements() <= 1) return tensor;
  const Tensor packed = MemoryOrder(tensor).packed(tensor);
  Extents shape = tensor.shape();
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    if (shape[axis] > 1 && repeats_along(packed, axis)) shape[axis] = 1;
  }
  return tensor.strided(shape, tensor.strides());
}

}  // namespace ingot::opt
