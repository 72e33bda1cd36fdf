#include "targets/gpu/providers/conv/fragments.h"

#include <cstdint>
#include <optional>
#include <utility>

#include "base/check.h"
#include "weights/transforms.h"

namespace ingot::gpu {

std::optional<SlabMma> SlabMma::of(const Chip& chip) {
  if (chip.tensor_cores == TensorCores::none) return std::nullopt;
  if (chip.tensor_cores == TensorCores::mma_sync) return SlabMma();
  return SlabMma{.kind = chip.tensor_cores,
                 .wave_size = chip.wave_size,
                 .row_lanes = chip.wave_size / 16,
                 .columns = 16,
                 .step_bytes = chip.wave_size,
                 .deals_columns = chip.repeats_operands};
}

View SlabMma::add_fragments(Schedule& schedule, const Weight& weights, int run, RowsIn rows) const {
  const auto element_bytes = static_cast<std::int64_t>(size_of(weights.dtype()));
  const std::int64_t step = (rows == RowsIn::registers ? held_bytes() : step_bytes) / element_bytes;
  const std::int64_t word = 4 / element_bytes;
  const std::int64_t group = std::int64_t{row_lanes} * run;
  const std::int64_t blocks = weights.shape()[0];
  const std::int64_t n = round_up(weights.shape()[1], group);
  const std::int64_t k = round_up(weights.shape()[2], step);
  // Lane q's column e of MMA j is column run * q + lane_columns * j + e of its group.
  Extents shape = {blocks, k / step, n / group, run / lane_columns(), row_lanes, lane_columns()};
  Extents strides = {n * k, step, group * k, lane_columns() * k, run * k, k};
  if (deals_columns) {
    std::swap(shape[4], shape[5]);
    std::swap(strides[4], strides[5]);
  }
  if (kind != TensorCores::mma_sync) {
    shape.insert(shape.end() - 2, row_lanes);
    strides.insert(strides.end() - 2, 4 * word);
    shape.push_back(4 * word);
    strides.push_back(1);
  } else if (rows == RowsIn::shared_memory) {
    shape.insert(shape.end(), {4, 2, word});
    strides.insert(strides.end(), {word, 4 * word, 1});
  } else {
    // Four of the matrices that ldmatrix and wgmma read, each with one word of every lane's 16 bytes.
    shape.insert(shape.end() - 2, 4);
    strides.insert(strides.end() - 2, word);
    shape.insert(shape.end(), {4, word});
    strides.insert(strides.end(), {4 * word, 1});
  }
  return schedule.add_constant(zero_padded(weights, {blocks, n, k}).strided(shape, strides));
}

Weight in_blocks(const Weight& weights, std::int64_t block_n) {
  const std::int64_t blocks = divide_up(weights.shape()[0], block_n);
  const std::int64_t k = weights.shape()[1];
  return zero_padded(weights, {blocks * block_n, k}).reshaped({blocks, block_n, k});
}

}  // namespace ingot::gpu
