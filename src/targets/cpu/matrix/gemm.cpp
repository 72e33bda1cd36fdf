// A cache-blocked GEMM. A task owns one M x N block of the result, and walks K in slices, calling the
// microkernel for each packed panel of B. A is read in place where its type and strides allow. There is no
// split-K, so the order of a sum never depends on the threads.
#include "targets/cpu/matrix/gemm.h"

#include <omp.h>

#include <algorithm>
#include <cstring>

#include "base/check.h"
#include "base/parallel.h"

namespace ingot::cpu {
namespace {

// A panel of this K takes half of a 32 KiB first-level cache, and a block's rows and accumulators half of a
// 512 KiB second.
constexpr std::int64_t most_k = 256;
constexpr std::int64_t most_m = 132;
constexpr std::int64_t most_n = 256;
/// Fewer multiplications than this are not worth waking another thread for.
constexpr std::int64_t multiplies_per_task = 1 << 18;

/// The size of `total` cut into equal pieces of at most `most`, rounded up to a multiple.
std::int64_t piece_size(std::int64_t total, std::int64_t most, std::int64_t multiple) {
  return round_up(divide_up(total, divide_up(total, most)), multiple);
}

struct Blocking {
  explicit Blocking(const Gemm& gemm)
      : m(piece_size(gemm.m, most_m, gemm.arithmetic.panel_rows)),
        n(piece_size(gemm.n, most_n, gemm.arithmetic.panel_width)),
        k(piece_size(gemm.k, most_k * gemm.arithmetic.k_multiple,
                     gemm.arithmetic.k_multiple == 4 ? RoundedBlock::size : 16)) {
    // Shrinks the blocks until the threads' shares are nearly equal.
    const std::int64_t threads = omp_get_max_threads();
    const auto is_balanced = [&] {
      const std::int64_t tasks = gemm.batches * divide_up(gemm.m, m) * divide_up(gemm.n, n);
      return round_up(tasks, threads) * 8 <= tasks * 9;
    };
    const std::int64_t least_m = 4 * gemm.arithmetic.panel_rows;
    while (!is_balanced() && m * n * gemm.k >= 2 * multiplies_per_task) {
      if (m > least_m && (m > n || n == gemm.arithmetic.panel_width)) {
        m = round_up(m / 2, gemm.arithmetic.panel_rows);
      } else if (n > gemm.arithmetic.panel_width) {
        n = round_up(n / 2, gemm.arithmetic.panel_width);
      } else {
        break;
      }
    }
  }

  std::int64_t m;
  std::int64_t n;
  std::int64_t k;
};

/// One thread's part in a GEMM.
class Worker {
 public:
  Worker(const Gemm& gemm, const Blocking& blocking, const Frame& frame, const Placement* placement)
      : gemm_(gemm), arithmetic_(gemm.arithmetic), blocking_(blocking), frame_(frame) {
    const auto room = [](Purpose purpose, DType type, std::int64_t rows, std::int64_t stride) {
      return Matrix{type, working_memory(purpose, rows * stride * size_of(type)), stride};
    };
    // The padding keeps rows out of each other's cache sets.
    a_room_ = room(Purpose::rows, arithmetic_.operand, blocking.m, blocking.k + 16);
    accumulators_ = room(Purpose::accumulators, arithmetic_.accumulator, blocking.m, blocking.n + 16);
    panel_room_ = room(Purpose::panel, arithmetic_.operand, blocking.k, arithmetic_.panel_width).data;
    if (placement != nullptr) epilogue_.emplace(gemm.epilogue, *placement, blocking.n);
  }

  void compute(std::int64_t batch, Submatrix block) {
    const Gemm::Route* route = gemm_.routes.empty() ? nullptr : &gemm_.routes[batch];
    if (route != nullptr) block.rows = std::min(block.rows, std::ssize(route->rows) - block.row);
    if (block.rows <= 0) return;
    const std::int64_t matrix = route != nullptr ? route->matrix : batch;
    const std::int64_t out_row = block.row + (gemm_.side_by_side ? 0 : batch * gemm_.m);
    const std::int64_t out_column = block.column + (gemm_.side_by_side ? batch * gemm_.n : 0);
    if (gemm_.b.multiplies(route != nullptr ? std::ssize(route->rows) : gemm_.m)) {
      multiply_by_panels(batch, matrix, block);
    } else {
      multiply(batch, matrix, block, out_row, out_column);
    }
    if (route != nullptr) {
      for (std::int64_t i = 0; i < block.rows; ++i)
        epilogue_->run(accumulators_.from(i, 0), route->rows[block.row + i], 1, out_column, block.columns);
    } else if (epilogue_) {
      epilogue_->run(accumulators_, out_row, block.rows, out_column, block.columns);
    }
  }

 private:
  void multiply(std::int64_t batch, std::int64_t matrix, const Submatrix& block, std::int64_t out_row,
                std::int64_t out_column) const {
    for (std::int64_t first = 0; first < gemm_.k; first += blocking_.k) {
      const std::int64_t k = std::min(blocking_.k, gemm_.k - first);
      const Matrix a = read_a(batch, {block.row, block.rows, first, k});
      for (std::int64_t done = 0; done < block.columns; done += arithmetic_.panel_width) {
        const void* panel = gemm_.b.read(frame_, matrix, block.column + done, first, k, panel_room_);
        void* accumulators = accumulators_.from(0, done).data;
        MultiplyCall call{.a = a.data,
                          .a_stride = a.row_stride,
                          .b = panel,
                          .out = accumulators,
                          .out_stride = accumulators_.row_stride,
                          .m = block.rows,
                          .n = std::min<std::int64_t>(arithmetic_.panel_width,
                                                      round_up(block.columns - done, arithmetic_.lanes)),
                          // A panel's padding is zero, so K may take in any integers after it.
                          .k = round_up(k, arithmetic_.k_multiple),
                          .initial = first > 0 ? accumulators : nullptr,
                          .initial_stride = accumulators_.row_stride,
                          .upcoming = next_panel(matrix, block, done, first)};
        if (!epilogue_)
          add_plain_epilogue(call, out_row, out_column + done, first == 0, first + k == gemm_.k);
        arithmetic_.multiply(call);
      }
    }
  }

  void multiply_by_panels(std::int64_t batch, std::int64_t matrix, const Submatrix& block) const {
    // Few rows stay in cache for all of K. Each panel is then finished before the next, so B is one stream.
    const std::int64_t width = arithmetic_.panel_width;
    const std::int64_t span = block.rows <= 4 * std::int64_t{arithmetic_.panel_rows} ? width : block.columns;
    for (std::int64_t start = 0; start < block.columns; start += span) {
      for (std::int64_t first = 0; first < gemm_.k; first += blocking_.k) {
        const std::int64_t k = std::min(blocking_.k, gemm_.k - first);
        const Matrix a = read_a(batch, {block.row, block.rows, first, k});
        for (std::int64_t done = start; done < start + span; done += width) {
          gemm_.b.multiply(frame_, matrix, block.column + done,
                           {.a = a.data,
                            .a_stride = a.row_stride,
                            .out = static_cast<float*>(accumulators_.data) + done,
                            .out_stride = accumulators_.row_stride,
                            .m = block.rows,
                            .first = first,
                            .k = k});
        }
      }
    }
  }

  /// Rows that are not whole words are copied, since the last word would pass their end.
  Matrix read_a(std::int64_t batch, const Submatrix& block) const {
    const Matrix a = gemm_.a(batch, block, a_room_);
    const int word = arithmetic_.k_multiple;
    if (a.data == a_room_.data || (block.columns % word == 0 && a.row_stride % word == 0)) return a;
    copy_matrix(a, a_room_, block.rows, block.columns);
    return a_room_;
  }

  const void* next_panel(std::int64_t batch, const Submatrix& block, std::int64_t done,
                         std::int64_t first) const {
    std::int64_t column = block.column + done + arithmetic_.panel_width;
    if (column >= block.column + block.columns) {
      first += blocking_.k;
      if (first < gemm_.k) column = block.column;
      if (first >= gemm_.k) first = 0;
    }
    return gemm_.b.address(frame_, batch, column < gemm_.n ? column : 0, first);
  }

  void add_plain_epilogue(MultiplyCall& call, std::int64_t row, std::int64_t column, bool starts,
                          bool ends) const {
    const Epilogue::Plain& plain = *gemm_.epilogue.plain();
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

  const Gemm& gemm_;
  const Arithmetic& arithmetic_;
  const Blocking& blocking_;
  const Frame& frame_;
  Matrix a_room_;
  Matrix accumulators_;
  void* panel_room_;
  /// Empty if the epilogue is applied in registers.
  std::optional<Epilogue::Runner> epilogue_;
};

}  // namespace

Matrix rows_of(const Matrix& source, const Submatrix& block, const Matrix& room) {
  const Matrix part = source.from(block.row, block.column);
  if (part.dtype == room.dtype && part.column_stride == 1) return part;
  copy_matrix(part, room, block.rows, block.columns);
  return room;
}

void Gemm::run(const Frame& frame) const {
  const Blocking blocking(*this);
  std::optional<Placement> placement;
  if (!epilogue.plain() || n % arithmetic.lanes != 0 || !routes.empty() || b.multiplies(m))
    placement.emplace(epilogue.place(frame));
  const std::int64_t row_blocks = divide_up(m, blocking.m);
  const std::int64_t column_blocks = divide_up(n, blocking.n);
  const std::int64_t grain = divide_up(multiplies_per_task, blocking.m * blocking.n * k);
  parallel_for(batches * row_blocks * column_blocks, grain, [&](std::int64_t begin, std::int64_t end) {
    Worker worker(*this, blocking, frame, placement ? &*placement : nullptr);
    for (std::int64_t task = begin; task < end; ++task) {
      // Neighbouring tasks share their part of the larger operand.
      const std::int64_t block = task % (row_blocks * column_blocks);
      const std::int64_t row = (m >= n ? block / column_blocks : block % row_blocks) * blocking.m;
      const std::int64_t column = (m >= n ? block % column_blocks : block / row_blocks) * blocking.n;
      worker.compute(task / (row_blocks * column_blocks),
                     {row, std::min(blocking.m, m - row), column, std::min(blocking.n, n - column)});
    }
  });
}

}  // namespace ingot::cpu
