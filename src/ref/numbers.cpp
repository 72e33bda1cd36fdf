#include "ref/numbers.h"

#include <algorithm>
#include <cstring>

namespace ingot::ref {

void read_elements(const Tensor& tensor, std::int64_t begin, std::int64_t count, DType dtype, void* values) {
  const auto size = static_cast<std::int64_t>(size_of(tensor.dtype()));
  const auto wide_size = static_cast<std::int64_t>(size_of(dtype));
  const char* data = tensor.data_as<char>();
  if (tensor.is_dense()) return convert_elements(tensor.dtype(), data + begin * size, dtype, values, count);

  const Extents& shape = tensor.shape();
  int last = tensor.rank() - 1;
  while (shape[last] == 1) --last;
  const std::int64_t step = tensor.strides()[last];
  char* out = static_cast<char*>(values);
  for (const std::int64_t end = begin + count; begin < end;) {
    std::int64_t offset = 0;
    for (std::int64_t axis = last, rest = begin; axis >= 0; rest /= shape[axis--]) {
      offset += rest % shape[axis] * tensor.strides()[axis];
    }
    const std::int64_t length = std::min(end - begin, shape[last] - begin % shape[last]);
    if (step == 1) {
      convert_elements(tensor.dtype(), data + offset * size, dtype, out, length);
    } else {
      for (std::int64_t i = 0; i < length; ++i) {
        if (step == 0 && i > 0 && wide_size == sizeof(double)) {
          std::memcpy(out + i * sizeof(double), out, sizeof(double));
        } else {
          convert_elements(tensor.dtype(), data + (offset + i * step) * size, dtype, out + i * wide_size, 1);
        }
      }
    }
    out += length * wide_size;
    begin += length;
  }
}

}  // namespace ingot::ref
