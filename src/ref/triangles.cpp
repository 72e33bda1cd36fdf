#include "base/check.h"
#include "ref/numbers.h"
#include "ref/primitives.h"

namespace ingot::ref {
namespace {

using Matrix = std::vector<double>;

/// Matrix number `index` of `x` as a lower triangle: an upper one is transposed.
Matrix lower_triangle(const Tensor& x, std::int64_t index, bool upper) {
  const std::int64_t n = x.shape().back();
  const Matrix whole = read<double>(x, index * n * n, n * n);
  Matrix lower(n * n);
  for (std::int64_t i = 0; i < n; ++i) {
    for (std::int64_t j = 0; j <= i; ++j) lower[i * n + j] = upper ? whole[j * n + i] : whole[i * n + j];
  }
  return lower;
}

/// Replaces b [n, columns] with the solution of l x = b, or of l' x = b.
void solve(const Matrix& l, std::int64_t n, bool transposed, Matrix& b) {
  const std::int64_t columns = std::ssize(b) / n;
  for (std::int64_t step = 0; step < n; ++step) {
    const std::int64_t i = transposed ? n - 1 - step : step;
    for (std::int64_t k = transposed ? i + 1 : 0; k < (transposed ? n : i); ++k) {
      const double factor = transposed ? l[k * n + i] : l[i * n + k];
      for (std::int64_t j = 0; j < columns; ++j) b[i * columns + j] -= factor * b[k * columns + j];
    }
    for (std::int64_t j = 0; j < columns; ++j) b[i * columns + j] /= l[i * n + i];
  }
}

}  // namespace

std::vector<Tensor> compute(const op::Cholesky& op, const Evaluation& e) {
  const std::int64_t n = e.shape.back();
  Tensor result = e.blank();
  Tensor failures = Tensor::zeros(DType::i64, Extents(e.shape.begin(), e.shape.end() - 2));
  for (std::int64_t index = 0; index < failures.elements(); ++index) {
    Matrix l = lower_triangle(e.in[0], index, op.upper);
    Matrix factor(n * n);
    std::int64_t& failure = failures.data_as<std::int64_t>()[index];
    for (std::int64_t i = 0; i < n; ++i) {
      for (std::int64_t j = 0; j <= i; ++j) {
        double& entry = l[i * n + j];
        for (std::int64_t k = 0; k < j; ++k) entry -= l[i * n + k] * l[j * n + k];
        if (j < i) {
          entry /= l[j * n + j];
        } else if (entry > 0 && std::isfinite(entry)) {
          entry = std::sqrt(entry);
        } else if (failure == 0) {
          failure = i + 1;
        }
        factor[op.upper ? j * n + i : i * n + j] = entry;
      }
    }
    write(result, index * n * n, factor);
  }
  return {result, failures};
}

Tensor compute(const op::CholeskyInverse& op, const Evaluation& e) {
  const std::int64_t n = e.shape.back();
  Tensor result = e.blank();
  for (std::int64_t index = 0; index < result.elements() / (n * n); ++index) {
    const Matrix l = lower_triangle(e.in[0], index, op.upper);
    Matrix inverse(n * n);
    for (std::int64_t i = 0; i < n; ++i) inverse[i * n + i] = 1;
    solve(l, n, false, inverse);
    solve(l, n, true, inverse);
    for (std::int64_t i = 0; i < n; ++i) {
      for (std::int64_t j = 0; j < i; ++j) inverse[j * n + i] = inverse[i * n + j];
    }
    write(result, index * n * n, inverse);
  }
  return result;
}

Tensor compute(const op::TriangularSolve& op, const Evaluation& e) {
  const std::int64_t n = e.in[0].shape().back();
  const std::int64_t size = n * e.shape.back();
  Tensor result = e.blank();
  for (std::int64_t index = 0; index < result.elements() / size; ++index) {
    Matrix l = lower_triangle(e.in[0], index, op.upper);
    for (std::int64_t i = 0; op.unit_diagonal && i < n; ++i) l[i * n + i] = 1;
    Matrix x = read<double>(e.in[1], index * size, size);
    solve(l, n, op.upper, x);
    write(result, index * size, x);
  }
  return result;
}

}  // namespace ingot::ref
