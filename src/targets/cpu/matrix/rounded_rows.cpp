#include "targets/cpu/matrix/rounded_rows.h"

#include <algorithm>
#include <cstdint>
#include <functional>
#include <span>

#include "base/check.h"
#include "base/parallel.h"
#include "ir/matmul.h"

namespace ingot::cpu {
namespace {

constexpr std::int64_t block_bytes = sizeof(RoundedBlock);
/// Less work than this is not worth waking another thread for.
constexpr std::int64_t elements_per_task = 1 << 14;

}  // namespace

RoundedRows::RoundedRows(Workshop& shop, Step& step)
    : routines_(shop.routines), encoding_(*weight_encoding(*step.op)), k_(step.inputs[0].shape.back()) {
  const Shape& shape = step.inputs[0].shape;
  const Dim rows = product(std::span(shape).first(shape.size() - 1));
  blocks_ = shop.add_temporary(step, {DType::i8, {rows, ceil_div(k_, RoundedBlock::size), block_bytes}});
}

std::int64_t RoundedRows::padded_k(const Frame& frame) const {
  return round_up(frame(k_), RoundedBlock::size);
}

void RoundedRows::fill(const Frame& frame, const std::function<Matrix(std::int64_t)>& source) const {
  const std::int64_t k = frame(k_);
  const std::int64_t padded = padded_k(frame);
  const std::int64_t blocks = padded / RoundedBlock::size;
  parallel_for(
      frame(blocks_.shape[0]), divide_up(elements_per_task, k), [&](std::int64_t begin, std::int64_t end) {
        for (std::int64_t row = begin; row < end; ++row) {
          Matrix floats = source(row);
          if (floats.dtype != DType::f32 || floats.column_stride != 1 || k != padded) {
            const Matrix room{DType::f32, working_memory(Purpose::rows, padded * 4), padded};
            copy_matrix(floats, room, 1, k);
            std::fill_n(static_cast<float*>(room.data) + k, padded - k, 0.0F);
            floats = room;
          }
          routines_.round_row(static_cast<const float*>(floats.data), blocks,
                              divide_up(encoding_.group_k, RoundedBlock::size), bits_of(encoding_.code) == 4,
                              frame.data<RoundedBlock>(blocks_) + row * blocks);
        }
      });
}

Matrix RoundedRows::part(const Frame& frame, std::int64_t first_row, const Submatrix& block) const {
  return Matrix{DType::i8, frame.data(blocks_), frame(blocks_.shape[1]) * block_bytes}.from(
      first_row + block.row, block.column / RoundedBlock::size * block_bytes);
}

}  // namespace ingot::cpu
