#include "data/argument.h"

#include <algorithm>
#include <vector>

#include "data/text.h"
#include "ingot/device.h"

namespace ingot::mgx {
namespace {

/// Marsaglia's xorshift generator with three words of state.
class Xorshift {
 public:
  explicit Xorshift(std::uint64_t seed) : newest_(521288629 ^ seed) {}

  std::uint64_t next() {
    std::uint64_t mixed = oldest_ ^ (oldest_ << 16);
    mixed ^= mixed >> 5;
    mixed ^= mixed << 1;
    oldest_ = std::exchange(middle_, newest_);
    return newest_ = mixed ^ oldest_ ^ middle_;
  }

 private:
  std::uint64_t oldest_ = 123456789;
  std::uint64_t middle_ = 362436069;
  std::uint64_t newest_;
};

}  // namespace

Shape shape_of(const Tensor& tensor) { return Shape(tensor.dtype(), tensor.shape(), tensor.strides()); }

Tensor as_argument(const Tensor& tensor) { return tensor.rank() > 0 ? tensor : tensor.strided({1}, {0}); }

Tensor without_rank(const Tensor& tensor) {
  return tensor.rank() == 1 && tensor.elements() == 1 ? tensor.strided({}, {}) : tensor;
}

Tensor laid_out(const Tensor& span, const Shape& shape) {
  if (std::ranges::min(shape.strides()) < 0)
    fail<InputError>("the shape is {}, but strides may not be negative here", to_text(shape));
  return span.strided(shape.lens(), shape.strides());
}

Tensor zero_argument(const Shape& shape) {
  return laid_out(Tensor::zeros(shape.type(), {shape.span()}), shape);
}

Tensor generate_argument(const Shape& shape, std::uint64_t seed) {
  constexpr std::int64_t piece = 1 << 16;
  const DType type = shape.type();
  const std::int64_t choices = is_float(type)     ? 32
                               : is_integer(type) ? std::int64_t{1} << (5 * size_of(type))
                                                  : 2;
  const Tensor span = Tensor::empty(type, {shape.span()});
  Xorshift random(seed);
  std::vector<double> values;
  for (std::int64_t first = 0; first < span.elements(); first += piece) {
    values.resize(std::min(piece, span.elements() - first));
    for (double& value : values) {
      const auto drawn = static_cast<double>(random.next() % choices);
      value = is_float(type)    ? drawn / 16 - 1
              : is_signed(type) ? static_cast<double>(choices) / 2 - drawn
                                : drawn;
    }
    const Extents count = {std::ssize(values)};
    copy(Tensor::from_doubles(type, count, values), span.strided(count, {1}, first));
  }
  return laid_out(span, shape);
}

Tensor located(const Tensor& tensor, const std::shared_ptr<Device>& device) {
  if (tensor.elements() == 0 || tensor.memory() != Memory::host) return tensor;
  if (tensor.data() == nullptr)
    fail<InputError>("an argument of {} has a null buffer", to_text(shape_of(tensor)));
  const Memory memory = device ? memory_at(*device, tensor.data()) : Memory::host;
  if (memory == Memory::host) return tensor;
  return {tensor.dtype(), tensor.shape(), tensor.strides(), tensor.data(), tensor.owner(), memory, device};
}

Tensor host_copy(const Tensor& tensor) {
  Tensor result = Tensor::empty(tensor.dtype(), tensor.shape());
  copy(tensor, result);
  return result;
}

bool are_equal(const Tensor& a, const Tensor& b) {
  if (shape_of(a) != shape_of(b)) return false;
  return is_float(a.dtype()) ? a.to_host().to_doubles() == b.to_host().to_doubles()
                             : a.to_host().to_integers() == b.to_host().to_integers();
}

}  // namespace ingot::mgx
