#pragma once

#include <span>
#include <vector>

#include "ir/graph.h"

namespace ingot::ref {

/// One node on one set of operands.
struct Evaluation {
  const Node& node;
  std::span<const Tensor> in;
  Bindings bindings;
  std::uint64_t run;
  /// The type and shape of the first result.
  DType dtype;
  Extents shape;

  /// A first result to fill in.
  Tensor blank() const { return Tensor::empty(dtype, shape); }
};

Tensor compute(const op::Iota& op, const Evaluation& e);
Tensor compute(const op::Random& op, const Evaluation& e);
Tensor compute(const op::Elementwise& op, const Evaluation& e);
Tensor compute(const op::Cast& op, const Evaluation& e);
Tensor compute(const op::Quantize& op, const Evaluation& e);
Tensor compute(const op::Dequantize& op, const Evaluation& e);
Tensor compute(const op::CheckIndex& op, const Evaluation& e);

Tensor compute(const op::Reduce& op, const Evaluation& e);
Tensor compute(const op::Scan& op, const Evaluation& e);
Tensor compute(const op::Scatter& op, const Evaluation& e);
std::vector<Tensor> compute(const op::Update& op, const Evaluation& e);
Tensor compute(const op::Pool& op, const Evaluation& e);
Tensor compute(const op::Softmax& op, const Evaluation& e);
Tensor compute(const op::Normalize& op, const Evaluation& e);
std::vector<Tensor> compute(const op::Sort& op, const Evaluation& e);
std::vector<Tensor> compute(const op::Compact& op, const Evaluation& e);
Tensor compute(const op::Nms& op, const Evaluation& e);

Tensor compute(const op::MatMul& op, const Evaluation& e);
Tensor compute(const op::GroupedMatMul& op, const Evaluation& e);
Tensor compute(const op::Conv& op, const Evaluation& e);
Tensor compute(const op::Attention& op, const Evaluation& e);
Tensor compute(const op::PagedAttention& op, const Evaluation& e);

std::vector<Tensor> compute(const op::Recurrent& op, const Evaluation& e);
Tensor compute(const op::EmbeddingBag& op, const Evaluation& e);

std::vector<Tensor> compute(const op::Cholesky& op, const Evaluation& e);
Tensor compute(const op::CholeskyInverse& op, const Evaluation& e);
Tensor compute(const op::TriangularSolve& op, const Evaluation& e);

/// `count` pairs of offsets into two planes. The window's side steps by the last axis' stride, and the other
/// by 1.
struct WindowRun {
  std::int64_t in_window;
  std::int64_t position;
  std::int64_t count;
};

/// For each element of the window, in row-major order, where it meets the plane `covered` as the window
/// takes each place in `positions`.
std::vector<std::vector<WindowRun>> window_runs(const std::vector<WindowAxis>& window, const Extents& covered,
                                                const Extents& positions, Bindings bindings);

/// Replaces scores with their softmax, or its logarithm.
void softmax_in_place(std::span<double> scores, bool log);

}  // namespace ingot::ref
