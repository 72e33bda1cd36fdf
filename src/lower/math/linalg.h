#pragma once

#include "ir/builder.h"

namespace ingot::lowering {

/// op::TriangularSolve, after broadcasting the batch axes.
Value solve_triangular(Builder& b, const op::TriangularSolve& system, Value matrix, Value right_side);

}  // namespace ingot::lowering
