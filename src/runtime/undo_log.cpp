#include "runtime/undo_log.h"

#include <vector>

namespace ingot::runtime {

void undo(std::span<const Overwritten> log, Stream stream) {
  for (auto entry = log.rbegin(); entry != log.rend(); ++entry) {
    const Tensor& target = entry->target;
    Device* const device = target.device().get();
    const auto transfer = [&](const Tensor& from, const Tensor& to) {
      device != nullptr ? device->copy(from, to, stream) : copy(from, to);
    };
    const Tensor numbers = Tensor::empty(DType::i64, entry->rows.shape());
    transfer(entry->rows, numbers);
    const std::span rows(numbers.data_as<std::int64_t>(), numbers.elements());
    const std::int64_t width = entry->replaced.shape()[1];
    for (std::int64_t first = 0, end = 1; first < std::ssize(rows); first = end++) {
      if (rows[first] < 0) continue;
      while (end < std::ssize(rows) && rows[end] == rows[end - 1] + 1) ++end;
      const Extents run = {(end - first) * width};
      transfer(entry->replaced.strided(run, {}, first * width), target.strided(run, {}, rows[first] * width));
    }
    if (device != nullptr) device->synchronize(stream);
  }
}

}  // namespace ingot::runtime
