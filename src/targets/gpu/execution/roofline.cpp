#include "targets/gpu/execution/roofline.h"

#include <algorithm>

namespace ingot::gpu {
namespace {

/// The rate for operands of this type, as a share of that for 16-bit ones.
double relative_rate(DType type, const Session& session) {
  const std::size_t bytes = size_of(type);
  if (bytes == 1) return is_float(type) && !session.chip().fp8_tensor_cores ? 1 : 2;
  if (bytes == 2) return 1;
  if (bytes == 4 && session.options.precision == Precision::tf32) return 0.5;
  return bytes == 4 && session.chip().fast_tf32 ? 0.5 / 3 : 1 / 15.0;
}

}  // namespace

double roofline_milliseconds(const Step& step, const Work& work, const Session& session) {
  const Chip& chip = session.chip();
  const Step& main = main_part(step);
  const double rate = chip.flops_per_second * (main.op ? relative_rate(main.inputs[0].dtype, session) : 1);
  return 1e3 * std::max(static_cast<double>(work.flops) / rate,
                        static_cast<double>(work.bytes) / chip.bytes_per_second);
}

}  // namespace ingot::gpu
