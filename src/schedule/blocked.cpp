// Recursive blocked factorisation and substitution. A narrow panel is solved directly, and all the other work
// is GEMM updates of the columns after it. Upper triangles and transposes are only other strides, so one
// sweep serves all three operators on every target.
#include "schedule/blocked.h"

#include <algorithm>
#include <bit>
#include <functional>

#include "base/check.h"

namespace ingot::blocked {
namespace {

using Job = Panel::Job;

/// Elimination of the columns from left to right. Halving makes most of the work a few deep products.
struct Sweep {
  Sizes sizes;
  /// Finishes the columns from `begin` to `end`, to which all earlier ones have been applied.
  std::function<void(std::int64_t begin, std::int64_t end)> finish;
  /// Applies the columns from `begin` to `middle` to those from there to `end`.
  std::function<void(std::int64_t begin, std::int64_t middle, std::int64_t end)> apply;

  void run(std::int64_t begin, std::int64_t end) const {
    while (end - begin > sizes.panel) {
      const auto panels = static_cast<std::uint64_t>(divide_up(end - begin, sizes.panel));
      const auto half = static_cast<std::int64_t>(std::bit_floor(panels - 1)) * sizes.panel;
      const std::int64_t middle = begin + std::min(half, sizes.depth);
      run(begin, middle);
      apply(begin, middle, end);
      begin = middle;
    }
    finish(begin, end);
  }
};

Part diagonal_block(const Part& square, std::int64_t begin, std::int64_t end) {
  return square.row_range(begin, end).column_range(begin, end);
}

/// Replaces the lower triangle with its Cholesky factor.
void factor(const Part& a, const Sizes& sizes, Worker& worker) {
  const auto finish = [&](std::int64_t begin, std::int64_t end) {
    const Part below = a.row_range(end, a.rows).column_range(begin, end);
    worker.substitute({Job::factor, diagonal_block(a, begin, end), below, begin});
  };
  const auto apply = [&](std::int64_t begin, std::int64_t middle, std::int64_t end) {
    const Part below = a.row_range(middle, a.rows);
    const Part done = below.column_range(begin, middle);
    worker.update({below.column_range(middle, end), done, done.row_range(0, end - middle), true});
  };
  Sweep{sizes, finish, apply}.run(0, a.rows);
}

/// Given a factor L with zeros above it, writes inverse(L') on and above the diagonal. That solves Y L' = I,
/// without the work on Y's zeros. Here and below, sums along Y's rows run backwards: its diagonal is often
/// by far the largest term, which every later addition would round.
void invert_factor(const Part& a, const Sizes& sizes, Worker& worker) {
  const auto finish = [&](std::int64_t begin, std::int64_t end) {
    const Part above = a.row_range(0, begin).column_range(begin, end);
    worker.substitute({Job::invert, diagonal_block(a, begin, end), above, begin});
  };
  const auto apply = [&](std::int64_t begin, std::int64_t middle, std::int64_t end) {
    const Part above = a.row_range(0, middle);
    worker.update({.result = above.column_range(middle, end),
                   .left = above.column_range(begin, middle).mirrored(),
                   .right = a.row_range(middle, end).column_range(begin, middle).mirrored(),
                   .triangle_row = begin});
  };
  Sweep{sizes, finish, apply}.run(0, a.rows);
}

/// Given an upper triangle Y, writes Y Y' on and below the diagonal.
void multiply_by_transpose(const Part& a, const Sizes& sizes, Worker& worker) {
  for (std::int64_t begin = 0; begin < a.rows; begin += sizes.depth) {
    const std::int64_t end = std::min(begin + sizes.depth, a.rows);
    const Part columns = a.row_range(0, end).column_range(begin, end).mirrored();
    worker.update({diagonal_block(a, 0, end), columns, columns, true, begin, true});
  }
}

/// Replaces x with x inverse(lower'), where x's rows are adjacent in memory.
void solve(const Part& lower, const Part& x, Job job, const Sizes& sizes, Worker& worker) {
  const auto finish = [&](std::int64_t begin, std::int64_t end) {
    worker.substitute({job, diagonal_block(lower, begin, end), x.column_range(begin, end), begin});
  };
  const auto apply = [&](std::int64_t begin, std::int64_t middle, std::int64_t end) {
    worker.update({x.column_range(middle, end).transposed(),
                   lower.row_range(middle, end).column_range(begin, middle), x.column_range(begin, middle)});
  };
  Sweep{sizes, finish, apply}.run(0, lower.rows);
}

}  // namespace

bool takes(const Op& op) {
  return std::holds_alternative<op::Cholesky>(op) || std::holds_alternative<op::CholeskyInverse>(op) ||
         std::holds_alternative<op::TriangularSolve>(op);
}

Part Part::row_range(std::int64_t begin, std::int64_t end) const {
  return {of, end - begin, columns, row_stride, column_stride, offset + begin * row_stride};
}

Part Part::column_range(std::int64_t begin, std::int64_t end) const {
  return transposed().row_range(begin, end).transposed();
}

Part Part::transposed() const { return {of, columns, rows, column_stride, row_stride, offset}; }

Part Part::mirrored() const {
  return {of, rows, columns, row_stride, -column_stride, offset + (columns - 1) * column_stride};
}

void run(const Step& step, Bindings bindings, const Sizes& sizes, Worker& worker) {
  const Extents strides = evaluate(step.inputs[0].strides, bindings);
  const Extents shape = evaluate(step.inputs.back().shape, bindings);
  const Part matrix = {Part::Of::matrix, shape[1], shape[1], strides[1], strides[2]};
  const Part result = {Part::Of::result, shape[1], shape[2], shape[2], 1};

  if (const auto* cholesky = std::get_if<op::Cholesky>(&*step.op)) {
    worker.spread(cholesky->upper ? matrix.transposed() : matrix, result, Spread::lower);
    factor(result, sizes, worker);
    if (cholesky->upper) worker.spread(result, result, Spread::upper);
  } else if (const auto* inverse = std::get_if<op::CholeskyInverse>(&*step.op)) {
    worker.spread(inverse->upper ? matrix.transposed() : matrix, result, Spread::lower);
    invert_factor(result, sizes, worker);
    multiply_by_transpose(result, sizes, worker);
    worker.spread(result, result, Spread::both);
  } else {
    const auto& system = std::get<op::TriangularSolve>(*step.op);
    const Job job = system.unit_diagonal ? Job::solve_unit : Job::solve;
    worker.copy_right_side();
    // With the unknowns in reverse order, an upper triangle is a lower one.
    const Part reversed = matrix.transposed().mirrored().transposed().mirrored();
    solve(system.upper ? reversed : matrix,
          system.upper ? result.transposed().mirrored() : result.transposed(), job, sizes, worker);
  }
}

double flops_of(const Step& step, Bindings bindings) {
  const Extents shape = evaluate(step.inputs.back().shape, bindings);
  const double share = std::holds_alternative<op::Cholesky>(*step.op)          ? 1.0 / 3
                       : std::holds_alternative<op::CholeskyInverse>(*step.op) ? 2.0 / 3
                                                                               : 1;
  return share * static_cast<double>(shape[0] * shape[1] * shape[2]) * static_cast<double>(shape[1]);
}

}  // namespace ingot::blocked
