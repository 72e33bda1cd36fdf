// The "ingot" domain: linear algebra that ONNX lacks.
#include "lower/math/linalg.h"

#include "lower/idioms.h"

namespace ingot::lowering {
namespace {

void cholesky(Context& c) {
  const std::vector<Value> results = c.b.emit_all(op::Cholesky{c.flag("upper")}, {c.input(0)});
  c.set_output(0, results[0]);
  c.set_output(1, results[1]);
}

Value cholesky_inverse(Context& c) { return c.b.emit(op::CholeskyInverse{c.flag("upper")}, {c.input(0)}); }

Value triangular_solve(Context& c) {
  return solve_triangular(c.b, {c.flag("upper"), c.flag("unit_diagonal")}, c.input(0), c.input(1));
}

}  // namespace

Value solve_triangular(Builder& b, const op::TriangularSolve& system, Value matrix, Value right_side) {
  std::vector<Value> operands = {matrix, right_side};
  Shape batch;
  for (const Value& x : operands) {
    require_rank_from(x, 2);
    batch = broadcast_shapes(batch, subshape(x.shape(), 0, x.rank() - 2));
  }
  for (Value& x : operands) x = b.broadcast(x, joined(batch, {x.dim(-2), x.dim(-1)}));
  return b.emit(system, operands);
}

void add_linalg(OperatorTable& table) {
  table.add("ingot.Cholesky", cholesky);
  table.add("ingot.CholeskyInverse", cholesky_inverse);
  table.add("ingot.TriangularSolve", triangular_solve);
}

}  // namespace ingot::lowering
