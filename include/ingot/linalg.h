#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "ingot/error.h"
#include "ingot/tensor.h"

/// Cholesky factors and triangular systems, with PyTorch's meanings. Operands are float32 or float64 matrices
/// [batch..., rows, columns] with any strides, on the host or a device. Results are dense, and on the device
/// if an operand was. Any number of threads may call these.
namespace ingot::linalg {

struct Options {
  /// The triangle that is read, and that a factor is written to. The other is never read.
  bool upper = false;
  /// For `solve_triangular`: whether it solves a x = b rather than x a = b, and whether it takes the diagonal
  /// to be ones without reading it.
  bool left = true;
  bool unit_diagonal = false;
  /// If defined, it receives the result and is returned. It may be an operand.
  Tensor out;
  /// By default, where the operands are.
  std::optional<std::string> target;
  std::optional<int> device;
  /// The driver's handle of the stream to work on.
  std::optional<std::uintptr_t> stream;
  /// Whether to wait for the result, and throw if it is not finite. Without this and with a `stream`, a call
  /// whose result stays on the device returns once the work is queued.
  bool check = true;
};

/// A matrix is not positive definite, or not finite.
struct NotPositiveDefiniteError : InputError {
  NotPositiveDefiniteError(const std::string& message, std::int64_t failed_pivot, std::int64_t failed_matrix)
      : InputError(message), pivot(failed_pivot), matrix(failed_matrix) {}

  /// The first that failed, counting from 1: the order of the leading minor that is not positive definite.
  std::int64_t pivot;
  /// Its position in the flattened batch.
  std::int64_t matrix;
};

struct Factorization {
  Tensor factor;
  /// int64 [batch...]: 0, or the first pivot that failed, counting from 1. That matrix's factor is
  /// unspecified.
  Tensor info;
};

/// The L for which a = L L', or the U for which a = U' U, with zeros in the other triangle.
Tensor cholesky(const Tensor& a, const Options& options = {});
/// As `cholesky`, without its check.
Factorization cholesky_ex(const Tensor& a, const Options& options = {});
/// The whole inverse of the matrix that has this Cholesky factor.
Tensor cholesky_inverse(const Tensor& factor, const Options& options = {});
/// The x for which a x = b, given a's Cholesky factor. Here and below, the batch axes broadcast.
Tensor cholesky_solve(const Tensor& b, const Tensor& factor, const Options& options = {});
Tensor solve_triangular(const Tensor& a, const Tensor& b, const Options& options = {});

/// Drops the plans that are kept for sizes that recur, and returns their working memory to the driver, with
/// that of tensors that have been freed.
void release_plans();

}  // namespace ingot::linalg
