#include "targets/cpu/matrix/gemm.h"

#include <omp.h>

#include <algorithm>
#include <cstring>

#include "base/check.h"
#include "base/parallel.h"

namespace ingot::cpu {
namespace {

// A panel this deep takes half of a 32 KiB first-level cache, and a block's rows and sums half of a 512 KiB
// second.
constexpr std::int64_t deepest_block = 256;
constexpr std::int64_t tallest_block = 132;
constexpr std::int64_t widest_block = 256;
/// Fewer multiplications than this are not worth waking another thread for.
constexpr std::int64_t products_per_task = 1 << 18;

/// The size of `total` cut into equal pieces of at most `most`, rounded up to a multiple.
std::int64_t piece_size(std::int64_t total, std::int64_t most, std::int64_t multiple) {
  return round_up(divide_up(total, divide_up(total, most)), multiple);
}

struct Blocking {
  explicit Blocking(const Gemm& product)
      : rows(piece_size(product.rows, tallest_block, product.arithmetic.panel_rows)),
        columns(piece_size(product.columns, widest_block, product.arithmetic.panel_width)),
        depth(piece_size(product.depth, deepest_block * product.arithmetic.depth_multiple, 16)) {
    // Shrinks the blocks until the threads' shares are nearly equal.
    const std::int64_t threads = omp_get_max_threads();
    const auto is_balanced = [&] {
      const std::int64_t tasks =
          product.batches * divide_up(product.rows, rows) * divide_up(product.columns, columns);
      return round_up(tasks, threads) * 8 <= tasks * 9;
    };
    const std::int64_t fewest_rows = 4 * product.arithmetic.panel_rows;
    while (!is_balanced() && rows * columns * product.depth >= 2 * products_per_task) {
      if (rows > fewest_rows && (rows > columns || columns == product.arithmetic.panel_width)) {
        rows = round_up(rows / 2, product.arithmetic.panel_rows);
      } else if (columns > product.arithmetic.panel_width) {
        columns = round_up(columns / 2, product.arithmetic.panel_width);
      } else {
        break;
      }
    }
  }

  std::int64_t rows;
  std::int64_t columns;
  std::int64_t depth;
};

/// One thread's part in a product.
class Worker {
 public:
  Worker(const Gemm& product, const Blocking& blocking, const Frame& frame, const Placement* placement)
      : product_(product), arithmetic_(product.arithmetic), blocking_(blocking), frame_(frame) {
    const auto room = [](Purpose purpose, DType type, std::int64_t rows, std::int64_t stride) {
      return Matrix{type, working_memory(purpose, rows * stride * size_of(type)), stride};
    };
    // The padding keeps rows out of each other's cache sets.
    left_room_ = room(Purpose::rows, arithmetic_.operand, blocking.rows, blocking.depth + 16);
    sums_ = room(Purpose::sums, arithmetic_.sum, blocking.rows, blocking.columns + 16);
    panel_room_ = room(Purpose::panel, arithmetic_.operand, blocking.depth, arithmetic_.panel_width).data;
    if (placement != nullptr) epilogue_.emplace(product.epilogue, *placement, blocking.columns);
  }

  void compute(std::int64_t batch, const Region& block) {
    const std::int64_t out_row = block.row + (product_.side_by_side ? 0 : batch * product_.rows);
    const std::int64_t out_column = block.column + (product_.side_by_side ? batch * product_.columns : 0);
    for (std::int64_t first = 0; first < product_.depth; first += blocking_.depth) {
      const std::int64_t depth = std::min(blocking_.depth, product_.depth - first);
      const Matrix left = read_left(batch, {block.row, block.rows, first, depth});
      for (std::int64_t done = 0; done < block.columns; done += arithmetic_.panel_width) {
        const Panels::Panel panel =
            product_.right.read(frame_, batch, block.column + done, first, depth, panel_room_);
        void* sums = sums_.from(0, done).data;
        MultiplyCall call{.a = left.data,
                          .a_stride = left.row_stride,
                          .b = panel.data,
                          .out = sums,
                          .out_stride = sums_.row_stride,
                          .rows = block.rows,
                          .columns = std::min<std::int64_t>(
                              arithmetic_.panel_width, round_up(block.columns - done, arithmetic_.lanes)),
                          // A panel's padding is zero, so a depth may take in any integers after it.
                          .depth = round_up(depth, arithmetic_.depth_multiple),
                          .initial = first > 0 ? sums : nullptr,
                          .initial_stride = sums_.row_stride,
                          .upcoming = panel.lasts ? next_panel(batch, block, done, first) : nullptr};
        if (!epilogue_)
          add_plain_epilogue(call, out_row, out_column + done, first == 0, first + depth == product_.depth);
        arithmetic_.multiply(call);
      }
    }
    if (epilogue_) epilogue_->run(sums_, out_row, block.rows, out_column, block.columns);
  }

 private:
  /// Rows that are not whole words are copied, since the last word would pass their end.
  Matrix read_left(std::int64_t batch, const Region& region) const {
    const Matrix left = product_.left(batch, region, left_room_);
    const int word = arithmetic_.depth_multiple;
    if (left.data == left_room_.data || (region.columns % word == 0 && left.row_stride % word == 0))
      return left;
    copy_matrix(left, left_room_, region.rows, region.columns);
    return left_room_;
  }

  const void* next_panel(std::int64_t batch, const Region& block, std::int64_t done,
                         std::int64_t first) const {
    std::int64_t column = block.column + done + arithmetic_.panel_width;
    if (column >= block.column + block.columns) {
      first += blocking_.depth;
      if (first < product_.depth) column = block.column;
      if (first >= product_.depth) first = 0;
    }
    return product_.right.read(frame_, batch, column < product_.columns ? column : 0, first, 0, nullptr).data;
  }

  void add_plain_epilogue(MultiplyCall& call, std::int64_t row, std::int64_t column, bool starts,
                          bool ends) const {
    const Epilogue::Plain& plain = *product_.epilogue.plain();
    if (starts && plain.bias) {
      call.initial = frame_.data<float>(*plain.bias) + column;
      call.initial_stride = 0;
    }
    if (!ends) return;
    call.out_stride = frame_(plain.out.strides[0]);
    call.out = frame_.data<float>(plain.out) + row * call.out_stride + column;
    if (plain.residual) {
      call.addend_stride = frame_(plain.residual->strides[0]);
      call.addend = frame_.data<float>(*plain.residual) + row * call.addend_stride + column;
    }
    if (plain.bounds) call.bounds = plain.bounds->data();
  }

  const Gemm& product_;
  const Arithmetic& arithmetic_;
  const Blocking& blocking_;
  const Frame& frame_;
  Matrix left_room_;
  Matrix sums_;
  void* panel_room_;
  /// Empty if the epilogue is applied in registers.
  std::optional<Epilogue::Runner> epilogue_;
};

}  // namespace

Matrix rows_of(const Matrix& source, const Region& region, const Matrix& room) {
  const Matrix part = source.from(region.row, region.column);
  if (part.dtype == room.dtype && part.column_stride == 1) return part;
  copy_matrix(part, room, region.rows, region.columns);
  return room;
}

void Gemm::run(const Frame& frame) const {
  const Blocking blocking(*this);
  std::optional<Placement> placement;
  if (!epilogue.plain() || columns % arithmetic.lanes != 0) placement.emplace(epilogue.place(frame));
  const std::int64_t row_blocks = divide_up(rows, blocking.rows);
  const std::int64_t column_blocks = divide_up(columns, blocking.columns);
  const std::int64_t grain = divide_up(products_per_task, blocking.rows * blocking.columns * depth);
  parallel_for(batches * row_blocks * column_blocks, grain, [&](std::int64_t begin, std::int64_t end) {
    Worker worker(*this, blocking, frame, placement ? &*placement : nullptr);
    for (std::int64_t task = begin; task < end; ++task) {
      // Neighbouring tasks share their part of the larger operand.
      const std::int64_t block = task % (row_blocks * column_blocks);
      const std::int64_t row = (rows >= columns ? block / column_blocks : block % row_blocks) * blocking.rows;
      const std::int64_t column =
          (rows >= columns ? block % column_blocks : block / row_blocks) * blocking.columns;
      worker.compute(task / (row_blocks * column_blocks), {row, std::min(blocking.rows, rows - row), column,
                                                           std::min(blocking.columns, columns - column)});
    }
  });
}

}  // namespace ingot::cpu
