// Cholesky factors, inverses and triangular solves: the jobs of schedule/blocked.h, on the GEMM microkernel.
// An update packs both operands once for all threads. Substitution runs down a packed panel, so that it
// vectorises across the right-hand sides.
#include <omp.h>

#include <algorithm>
#include <cmath>

#include "base/check.h"
#include "base/interrupt.h"
#include "base/parallel.h"
#include "schedule/blocked.h"
#include "targets/cpu/matrix/panels.h"

namespace ingot::cpu {
namespace {

using blocked::Part;
using Job = blocked::Panel::Job;

constexpr blocked::Sizes sizes = {.panel = 64, .depth = 256};
/// The results that one thread takes at a time. The rows divide `sizes.depth`.
constexpr std::int64_t task_rows = 128;
constexpr std::int64_t task_columns = 512;
/// Keeps packed rows out of each other's cache sets.
constexpr std::int64_t row_padding = 16;

template <class T>
struct Elements {
  explicit Elements(const Matrix& matrix)
      : data(static_cast<T*>(matrix.data)),
        row_stride(matrix.row_stride),
        column_stride(matrix.column_stride) {}
  T& operator()(std::int64_t row, std::int64_t column) const {
    return data[row * row_stride + column * column_stride];
  }

  T* data;
  std::int64_t row_stride;
  std::int64_t column_stride;
};

template <class T>
class TriangleWorker final : public blocked::Worker {
 public:
  TriangleWorker(const Step& step, const Frame& frame, const Arithmetic& arithmetic)
      : step_(step), frame_(frame), arithmetic_(arithmetic), width_(arithmetic.panel_width) {}

  void run(std::int64_t batch) {
    batch_ = batch;
    blocked::run(step_, frame_.bindings, sizes, *this);
  }

 private:
  void copy_right_side() override {
    const View& view = step_.inputs[1];
    const std::int64_t columns = frame_(view.shape[2]);
    const Matrix from = matrix_at(frame_, view, batch_);
    const Matrix to = matrix_at(frame_, step_.outputs[0], batch_);
    if (from.data != to.data) copy_matrix(from, to, frame_(view.shape[1]), columns);
  }

  void spread(const Part& from, const Part& to, blocked::Spread how) override {
    constexpr std::int64_t side = 64;
    parallel_for(divide_up(to.rows, side), 1, [&](std::int64_t begin, std::int64_t end) {
      const Matrix tile = room(Purpose::accumulators, side, side);
      for (std::int64_t row = begin * side; row < end * side; row += side) {
        const std::int64_t rows = std::min(side, to.rows - row);
        for (std::int64_t column = 0; column < row; column += side) {
          copy_matrix(at(from).from(row, column), tile, rows, side);
          place(tile, how != blocked::Spread::upper, at(to).from(row, column), rows, side);
          place(tile.transposed(), how != blocked::Spread::lower, at(to).from(column, row), side, rows);
        }
        const Elements<T> lower = copy_triangle(at(from).from(row, row), tile, rows, true);
        const Elements<T> square(at(to).from(row, row));
        for (std::int64_t i = 0; i < rows; ++i) {
          for (std::int64_t j = 0; j < i; ++j) {
            square(i, j) = how != blocked::Spread::upper ? lower(i, j) : 0;
            square(j, i) = how != blocked::Spread::lower ? lower(i, j) : 0;
          }
          square(i, i) = lower(i, i);
        }
      }
    });
  }

  void substitute(const blocked::Panel& panel) override {
    const std::int64_t size = panel.triangle.rows;
    const Matrix triangle = at(panel.triangle);
    if (panel.job == Job::factor) factor(Elements<T>(triangle), size, panel.position);

    // Negated below its diagonal.
    const bool is_unit = panel.job == Job::solve_unit;
    const Elements<T> factors = copy_triangle(triangle, room(Purpose::rows, size, size), size, !is_unit);
    for (std::int64_t i = 0; i < size; ++i) {
      for (std::int64_t j = 0; j < i; ++j) factors(i, j) = -factors(i, j);
      if (is_unit) factors(i, i) = 1;
    }
    parallel_for(divide_up(panel.rows.rows, width_), 2, [&](std::int64_t begin, std::int64_t end) {
      const Matrix unknowns = room(Purpose::panel, size, width_);
      for (std::int64_t row = begin * width_; row < end * width_; row += width_) {
        const std::int64_t count = std::min(width_, panel.rows.rows - row);
        const Matrix columns = at(panel.rows).from(row, 0).transposed();
        pack_panel(arithmetic_, columns, size, count, unknowns.data);
        solve_packed(factors, Elements<T>(unknowns), size, count);
        copy_matrix(unknowns, columns, size, count);
      }
    });
    if (panel.job == Job::invert) write_inverse(factors, Elements<T>(triangle), size);
  }

  void update(const blocked::Update& update) override {
    poll_interrupt();
    const std::int64_t k = update.left.columns;
    const std::int64_t rows = update.result.rows;
    const std::int64_t columns = update.result.columns;
    const std::int64_t left_size = rows * (k + row_padding);
    const std::int64_t needed = left_size + round_up(columns, width_) * k;
    if (packed_.elements() < needed) packed_ = Tensor::empty(arithmetic_.operand, {2 * needed});
    const Matrix left = {arithmetic_.operand, packed_.data(), k + row_padding};
    T* const panels = packed_.data_as<T>() + left_size;
    pack_left(update, left);
    pack_right(update, update.is_symmetric ? left : at(update.right), panels);

    const std::int64_t across = divide_up(columns, task_columns);
    parallel_for(divide_up(rows, task_rows) * across, 1, [&](std::int64_t begin, std::int64_t end) {
      for (std::int64_t task = begin; task < end; ++task) {
        const std::int64_t row = task / across * task_rows;
        const std::int64_t first = task % across * task_columns;
        for (std::int64_t column = first; column < std::min(first + task_columns, columns); column += width_)
          multiply(update, Elements<T>(left), panels + column * k, row, column);
      }
    });
  }

  Matrix at(const Part& part) const {
    const View& view = part.of == Part::Of::result ? step_.outputs[0] : step_.inputs[0];
    return {view.dtype, static_cast<T*>(matrix_at(frame_, view, batch_).data) + part.offset, part.row_stride,
            part.column_stride};
  }

  Matrix room(Purpose purpose, std::int64_t rows, std::int64_t columns) const {
    return {arithmetic_.operand, working_memory(purpose, rows * columns * sizeof(T)), columns};
  }

  static Elements<T> copy_triangle(const Matrix& from, const Matrix& to, std::int64_t size,
                                   bool with_diagonal) {
    const Elements<T> source(from);
    const Elements<T> copy(to);
    for (std::int64_t i = 0; i < size; ++i) {
      for (std::int64_t j = 0; j < (with_diagonal ? i + 1 : i); ++j) copy(i, j) = source(i, j);
    }
    return copy;
  }

  /// Writes the tile if it is `wanted`, and otherwise zeros.
  static void place(const Matrix& tile, bool wanted, const Matrix& to, std::int64_t rows,
                    std::int64_t columns) {
    if (wanted) return copy_matrix(tile, to, rows, columns);
    for (std::int64_t row = 0; row < rows; ++row) std::fill_n(&Elements<T>(to)(row, 0), columns, 0);
  }

  void factor(const Elements<T>& a, std::int64_t size, std::int64_t position) const {
    std::int64_t& failure = frame_.data<std::int64_t>(step_.outputs[1])[batch_];
    if (position == 0) failure = 0;
    for (std::int64_t j = 0; j < size; ++j) {
      const T* const top = &a(j, 0);
      for (std::int64_t i = j; i < size; ++i) {
        T* const row = &a(i, 0);
        double sum = 0;
#pragma omp simd reduction(+ : sum)
        for (std::int64_t k = 0; k < j; ++k) sum += static_cast<double>(row[k]) * top[k];
        const double rest = row[j] - sum;
        const bool fails = i == j && !(rest > 0 && std::isfinite(rest));
        if (fails && failure == 0) failure = position + j + 1;
        row[j] = static_cast<T>(i > j ? rest / top[j] : fails ? rest : std::sqrt(rest));
      }
    }
  }

  /// Forward substitution down a packed panel, whose columns are the right-hand sides.
  void solve_packed(const Elements<T>& factors, const Elements<T>& unknowns, std::int64_t size,
                    std::int64_t count) const {
    const std::int64_t columns = round_up(count, arithmetic_.lanes);
    for (std::int64_t i = 0; i < size; ++i) {
      T* const row = &unknowns(i, 0);
      if (i > 0) {
        arithmetic_.multiply({.a = &factors(i, 0),
                              .b = unknowns.data,
                              .out = row,
                              .m = 1,
                              .n = columns,
                              .k = i,
                              .initial = row});
      }
      const T reciprocal = 1 / factors(i, i);
      if (!std::isnormal(reciprocal)) {
        for (std::int64_t j = 0; j < columns; ++j) row[j] /= factors(i, i);
        continue;
      }
#pragma omp simd
      for (std::int64_t j = 0; j < columns; ++j) row[j] *= reciprocal;
    }
  }

  void write_inverse(const Elements<T>& factors, const Elements<T>& square, std::int64_t size) const {
    const Elements<T> unknowns(room(Purpose::panel, size, width_));
    for (std::int64_t first = 0; first < size; first += width_) {
      const std::int64_t count = std::min(width_, size - first);
      std::fill_n(unknowns.data, size * width_, 0);
      for (std::int64_t j = 0; j < count; ++j) unknowns(first + j, j) = 1;
      solve_packed(factors, unknowns, size, count);
      for (std::int64_t j = 0; j < count; ++j) {
        for (std::int64_t i = first + j; i < size; ++i) square(first + j, i) = unknowns(i, j);
      }
    }
  }

  void pack_left(const blocked::Update& update, const Matrix& left) const {
    const Part& part = update.left;
    parallel_for(part.rows, task_rows, [&](std::int64_t begin, std::int64_t end) {
      copy_matrix(at(part).from(begin, 0), left.from(begin, 0), end - begin, part.columns);
      const std::int64_t top = update.triangle_row.value_or(end);
      for (std::int64_t row = std::max(begin, top); row < end; ++row)
        std::fill_n(&Elements<T>(left)(row, part.columns - (row - top)), row - top, 0);
    });
  }

  void pack_right(const blocked::Update& update, const Matrix& right, T* panels) const {
    const std::int64_t k = update.right.columns;
    parallel_for(divide_up(update.right.rows, width_), 2, [&](std::int64_t begin, std::int64_t end) {
      for (std::int64_t row = begin * width_; row < end * width_; row += width_) {
        T* const panel = panels + row * k;
        pack_panel(arithmetic_, right.from(row, 0).transposed(), k, std::min(width_, update.right.rows - row),
                   panel);
        if (update.adds) continue;
#pragma omp simd
        for (std::int64_t i = 0; i < k * width_; ++i) panel[i] = -panel[i];
      }
    });
  }

  /// One task's rows, by the panel that starts at `column`.
  void multiply(const blocked::Update& update, const Elements<T>& left, const T* panel, std::int64_t row,
                std::int64_t column) const {
    const Elements<T> result(at(update.result));
    const std::int64_t end = std::min(row + task_rows, update.result.rows);
    const std::int64_t columns = std::min(width_, update.result.columns - column);
    const std::int64_t top = update.triangle_row.value_or(end);
    const bool keeps = !update.adds || row < top;
    const std::int64_t zeros = std::max<std::int64_t>(row - top, 0);
    const auto product = [&](std::int64_t first, std::int64_t last, const Elements<T>& to, bool adds) {
      if (first == last) return;
      arithmetic_.multiply({.a = &left(first, 0),
                            .a_stride = left.row_stride,
                            .b = panel,
                            .out = to.data,
                            .out_stride = to.row_stride,
                            .m = last - first,
                            .n = round_up(columns, arithmetic_.lanes),
                            .k = update.left.columns - zeros,
                            .initial = adds ? to.data : nullptr,
                            .initial_stride = to.row_stride});
    };

    // Rows that end at the diagonal, or within a vector, go through a tile of their own.
    const std::int64_t ragged = update.is_symmetric ? std::clamp(column, row, end) : row;
    const std::int64_t whole = columns % arithmetic_.lanes != 0 ? end
                               : update.is_symmetric            ? std::clamp(column + columns, row, end)
                                                                : row;
    const Elements<T> tile(room(Purpose::accumulators, task_rows, width_));
    product(ragged, whole, tile, false);
    for (std::int64_t i = ragged; i < whole; ++i) {
      T* const out = &result(i, column);
      const std::int64_t count = update.is_symmetric ? std::min(columns, i - column + 1) : columns;
      for (std::int64_t j = 0; j < count; ++j) out[j] = tile(i - ragged, j) + (keeps ? out[j] : 0);
    }
    product(whole, end, Elements<T>(at(update.result).from(whole, column)), keeps);
  }

  const Step& step_;
  const Frame& frame_;
  const Arithmetic& arithmetic_;
  const std::int64_t width_;
  std::int64_t batch_ = 0;
  Tensor packed_;
};

class Triangles final : public Kernel {
 public:
  Triangles(const Step& step, const Routines& routines)
      : step_(step), arithmetic_(step.inputs[0].dtype, routines) {}

  std::string name() const override { return "blocked"; }

  void run(const Frame& frame) const override {
    const std::int64_t count = frame(step_.inputs[0].shape[0]);
    const bool is_small = frame(step_.inputs[0].shape[1]) <= sizes.depth;
    // Threads take whole matrices if there are enough, and otherwise share the work on each.
    const std::int64_t grain = is_small || count >= 2 * omp_get_max_threads() ? 1 : count;
    parallel_for(count, grain, [&](std::int64_t begin, std::int64_t end) {
      arithmetic_.operand == DType::f32 ? run<float>(frame, begin, end) : run<double>(frame, begin, end);
    });
  }

 private:
  template <class T>
  void run(const Frame& frame, std::int64_t begin, std::int64_t end) const {
    TriangleWorker<T> worker(step_, frame, arithmetic_);
    for (std::int64_t batch = begin; batch < end; ++batch) worker.run(batch);
  }

  const Step& step_;
  Arithmetic arithmetic_;
};

}  // namespace

std::unique_ptr<Kernel> make_triangles(Workshop& shop, Step& step) {
  return std::make_unique<Triangles>(step, shop.routines);
}

}  // namespace ingot::cpu
