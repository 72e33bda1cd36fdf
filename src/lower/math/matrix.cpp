#include <cstdint>
#include <optional>
#include <vector>

#include "ir/matmul.h"
#include "lower/idioms.h"
#include "lower/math/activations.h"
#include "lower/math/reductions.h"

namespace ingot::lowering {
namespace {

Value gemm(Context& c) {
  Builder& b = c.b;
  Value left = c.input(0);
  Value right = c.input(1, 2);
  if (c.flag("transA") && left.rank() > 1) left = transposed(b, left);
  if (c.flag("transB")) right = transposed(b, right);
  const double alpha = c.real("alpha", 1);
  const double beta = c.has_input(2) ? c.real("beta", 1) : 0;
  const bool has_factors = alpha != 1 || (beta != 1 && beta != 0);
  const DType type = !has_factors             ? left.dtype()
                     : is_float(left.dtype()) ? wide_type(left.dtype())
                                              : DType::f64;
  const Value product = b.matmul(left, right, is_float(left.dtype()) ? type : left.dtype());
  Value y = scaled(b, b.cast(product, type), alpha);
  if (beta != 0) y = b.add(y, b.broadcast(scaled(b, b.cast(c.input(2), type), beta), y.shape()));
  return b.cast(y, left.dtype());
}

std::optional<WeightEncoding> encoding_of(const Context& c) {
  if (!c.has_input(2)) return std::nullopt;
  const std::int64_t zero = c.integer("zero", 0);
  INGOT_REQUIRE(zero >= -128 && zero <= 255, "the zero point cannot be {}", zero);
  WeightEncoding encoding = {.code = c.dtype("code"),
                             .scale = c.input(2).dtype(),
                             .group_k = c.positive("group_k"),
                             .group_n = c.positive("group_n", 1),
                             .has_zeros = c.has_input(3),
                             .zero = c.has_input(3) ? 0 : static_cast<int>(zero),
                             .rounds_activations = c.flag("rounds_activations")};
  INGOT_REQUIRE(is_weight_code(encoding.code), "weights cannot be codes of {}", encoding.code);
  const std::int64_t k = c.input(0).dim(-1).fix();
  if (encoding.group_k >= k) encoding.group_k = round_up(k, codes_per_byte(encoding));
  return encoding;
}

/// A product by weights as checkpoints hold them, [outputs, inputs], in floats or packed codes.
Value linear(Context& c) {
  Builder& b = c.b;
  const bool is_grouped = c.has_input(4);
  const int rank = is_grouped ? 3 : 2;
  const Value x = c.input(0, rank);
  const Value weights = c.input(1, rank);
  const DType result = c.dtype("output_type", x.dtype());
  const std::optional<WeightEncoding> encoding = encoding_of(c);
  std::vector<Value> operands = {x, encoding ? weights : transposed(b, b.cast(weights, x.dtype()))};
  if (encoding) operands.push_back(c.input(2));
  if (encoding && encoding->has_zeros) operands.push_back(c.input(3));
  if (!is_grouped) return b.emit(op::MatMul{result, encoding}, operands);
  operands.push_back(checked_position(b, c.input(4, 2), weights.dim(0)));
  return b.emit(op::GroupedMatMul{result, encoding}, operands);
}

Value fused_matmul(Context& c) {
  const auto operand = [&](int number, const char* batch_flag, const char* matrix_flag) {
    Value x = c.input(number);
    if (c.flag(batch_flag)) x = c.b.move_axis(x, 0, -2);
    return c.flag(matrix_flag) && x.rank() > 1 ? transposed(c.b, x) : x;
  };
  const DType type = c.input(0).dtype();
  const double alpha = c.real("alpha", 1);
  const Value product = c.b.matmul(operand(0, "transBatchA", "transA"), operand(1, "transBatchB", "transB"),
                                   alpha == 1 ? type : wide_type(type));
  return c.b.cast(scaled(c.b, product, alpha), type);
}

Value grouped_matmul(Context& c) {
  Builder& b = c.b;
  const Value x = c.input(0, 2);
  const Value weights = c.flag("transB") ? transposed(b, c.input(1, 3)) : c.input(1, 3);
  const Dim& groups = weights.dim(0);
  const Dim& width = weights.dim(2);
  const Value chosen = checked_position(b, c.input(2, 2), groups);
  require_shape(chosen, {x.dim(0), chosen.dim(1)}, "the group indices");
  const Value rows = b.broadcast(insert_axis(b, x, 1), joined(chosen.shape(), {x.dim(1)}));
  const Value y = b.emit(op::GroupedMatMul{x.dtype()}, {rows, weights, chosen});
  if (!c.has_input(3)) return y;
  require_shape(c.input(3), {groups, width}, "the bias");
  return b.add(y, b.gather(c.input(3), chosen, 0));
}

/// Gaussian elimination with partial pivoting. Each step takes out the pivot's row and the first column.
Value determinant(Context& c) {
  Builder& b = c.b;
  const Value x = c.input(0);
  require_rank_from(x, 2);
  const std::int64_t order = x.dim(-1).fix();
  INGOT_REQUIRE(decide_equal(x.dim(-2), order), "{} does not hold square matrices", x.type());
  Value rest = merge_axes(b, widened(b, x), 0, x.rank() - 2);
  Value result = b.full(rest.dtype(), {rest.dim(0), 1, 1}, 1);
  for (std::int64_t size = order; size > 0; --size) {
    const Value pivot_row = position_of_extreme(b, Combine::max, b.map(Fn::abs, b.slice(rest, 2, 0, 1)), 1);
    const Value top = take_along(b, rest, b.broadcast(pivot_row, {rest.dim(0), 1, size}), 1);
    const Value pivot = b.slice(top, 2, 0, 1);
    result = b.mul(result, b.select(b.equal(pivot_row, 0), pivot, b.map(Fn::neg, pivot)));
    const Value swapped =
        b.select(b.equal(positions(b, size, 1, 3), pivot_row), b.slice(rest, 1, 0, 1), rest);
    const Value below = b.slice(swapped, 1, 1, size - 1);
    const Value factors = b.div(b.slice(below, 2, 0, 1), masked(b, negated(b, b.equal(pivot, 0)), pivot, 1));
    rest = b.sub(b.slice(below, 2, 1, size - 1), b.mul(factors, b.slice(top, 2, 1, size - 1)));
  }
  return b.cast(b.reshape(result, subshape(x.shape(), 0, x.rank() - 2)), x.dtype());
}

}  // namespace

void add_matrix(OperatorTable& table) {
  table.add("MatMul", +[](Context& c) { return c.b.matmul(c.input(0), c.input(1)); });
  table.add("Gemm", gemm);
  table.add("GroupedMatMul", grouped_matmul);
  table.add("Det", determinant);
  table.add("com.microsoft.FusedMatMul", fused_matmul);
  table.add("com.microsoft.TransposeMatMul", fused_matmul);
  table.add("com.microsoft.FusedGemm", +[](Context& c) { return with_fused_activation(c, gemm(c)); });
  table.add("ingot.Linear", linear);
}

}  // namespace ingot::lowering
