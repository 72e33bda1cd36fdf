#pragma once

#include "ir/builder.h"
#include "runtime/queue.h"

namespace ingot::linalg {

enum class Function : std::uint8_t { cholesky, cholesky_inverse, cholesky_solve, solve_triangular };

/// A batch of matrices without gaps.
struct Layout {
  Extents shape;
  /// If set, memory holds the transposes, and `shape` is theirs.
  bool is_transposed = false;
  auto operator<=>(const Layout&) const = default;
};

/// All that a plan depends on.
struct Problem {
  Function function = Function::cholesky;
  DType dtype = DType::f32;
  /// The square matrix, and then any right-hand side.
  std::vector<Layout> operands;
  bool transposes_result = false;
  bool upper = false;
  bool left = true;
  bool unit_diagonal = false;
  bool check = true;
  auto operator<=>(const Problem&) const = default;
};

/// One compiled stage. Its first output is the result, which may be the memory of its last input if the two
/// have one layout. A factor's second output is its `info`. With `check`, an inverse's is its diagonal, and a
/// solution's is a number for each matrix that is finite only if all is well.
struct Plan {
  std::shared_ptr<Executable> executable;
  std::vector<TensorType> outputs;
};

/// The one engine that serves a target and a device.
runtime::Engine& engine_for(const std::string& target, int device);

/// For work on `queue`, which is the engine's.
Plan plan_for(runtime::Engine& engine, const Problem& problem, const runtime::Queue& queue);

}  // namespace ingot::linalg
