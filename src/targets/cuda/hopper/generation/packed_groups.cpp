// Where scales lie by column, a warp reads eight cache lines for each group, and waits for them. In this
// order one bulk copy brings a stage's along with its codes.
#include "targets/cuda/hopper/generation/packed_groups.h"

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <vector>

#include "base/check.h"
#include "base/parallel.h"
#include "ir/matmul.h"

namespace ingot::cuda {
namespace {

bool has_nan(std::span<const std::uint8_t> fp8_codes) {
  // Only a NaN's magnitude carries into the sign.
  std::uint8_t carries = 0;
#pragma omp simd reduction(| : carries)
  for (std::size_t i = 0; i < fp8_codes.size(); ++i) carries |= (fp8_codes[i] & 0x7f) + 1;
  return carries >= 0x80;
}

}  // namespace

Weight packed_groups(const Schedule& schedule, const Step& step) {
  constexpr std::int64_t most_slabs_per_tile = 4;
  constexpr std::int64_t most_groups_per_stage = 8;
  const std::int64_t group_n = weight_encoding(step.op.value())->group_n;
  const std::int64_t n = step.inputs[1].shape.end()[-2].sample();
  const std::int64_t groups = step.inputs[2].shape.back().sample();
  const std::int64_t matrices = step.inputs[2].rank() == 3 ? step.inputs[2].shape[0].sample() : 1;
  const auto size = static_cast<std::int64_t>(size_of(step.inputs[2].dtype));
  std::vector<Weight> operands;
  for (int i = 2; i <= weight_operands(*step.op); ++i)
    operands.push_back(schedule.weight(step.inputs[i]).dense());
  const std::int64_t quad_bytes = 2 * size * std::ssize(operands);
  const std::size_t group_operands = operands.size();
  if (weight_encoding(step.op.value())->code == DType::f8e4m3fn)
    operands.push_back(schedule.weight(step.inputs[1]).dense());
  const Extents shape = {matrices, round_up(divide_up(n, 64), most_slabs_per_tile),
                         groups > 1 ? round_up(groups, most_groups_per_stage) : 1, 32 * quad_bytes};

  const auto pack = [=](std::span<const Tensor> sources) {
    Tensor packed = Tensor::zeros(DType::u8, shape);
    parallel_for(matrices * n, 1024, [&](std::int64_t begin, std::int64_t end) {
      for (std::int64_t line = begin; line < end; ++line) {
        const std::int64_t column = line % n;
        const std::int64_t quad = column % 64 / 16 * 8 + column % 8;
        char* to = packed.data_as<char>() + (line / n * shape[1] + column / 64) * shape[2] * shape[3] +
                   quad * quad_bytes + column / 8 % 2 * size;
        char* const first_scale = to;
        for (const Tensor& source : sources.first(group_operands)) {
          const char* from =
              source.data_as<char>() + (line / n * divide_up(n, group_n) + column / group_n) * groups * size;
          for (std::int64_t group = 0; group < groups; ++group)
            std::memcpy(to + group * shape[3], from + group * size, size);
          to += 2 * size;
        }
        for (const Tensor& codes : sources.subspan(group_operands)) {
          const auto k = static_cast<std::size_t>(codes.shape().back());
          // All ones are NaN in every type of scale.
          if (has_nan({codes.data_as<std::uint8_t>() + line * k, k})) std::memset(first_scale, 0xff, size);
        }
      }
    });
    return packed;
  };
  return {text("pack groups of {} for {} columns", group_n, n), operands, DType::u8, shape, pack};
}

}  // namespace ingot::cuda
