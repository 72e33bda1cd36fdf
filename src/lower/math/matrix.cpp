#include "lower/idioms.h"
#include "lower/layers/packing.h"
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

Value decoded_weights(Context& c, Value bytes, const Dim& k) {
  Builder& b = c.b;
  const int last = bytes.rank() - 1;
  const DType code = c.dtype("code");
  INGOT_REQUIRE(bytes.dtype() == DType::u8 && size_of(code) == 1, "{} cannot hold codes of {}", bytes.type(),
                code);
  const Value fields = bits_of(code) == 4 ? bit_fields(b, bytes, 4) : bytes;
  const Value codes = b.cast(b.emit(op::Bitcast{code}, {b.slice(fields, last, 0, k)}), DType::f32);
  const auto spread = [&](int input) {
    const Value groups = b.cast(c.input(input, last + 1), DType::f32);
    const Value rows = b.slice(repeat_each(b, groups, last, c.positive("group_k")), last, 0, k);
    return b.slice(repeat_each(b, rows, last - 1, c.positive("group_n", 1)), last - 1, 0,
                   codes.dim(last - 1));
  };
  const auto zero = static_cast<double>(c.integer("zero", 0));
  return b.mul(c.has_input(3) ? b.sub(codes, spread(3)) : b.sub(codes, zero), spread(2));
}

/// A product by weights as checkpoints hold them, [outputs, inputs].
Value linear(Context& c) {
  Builder& b = c.b;
  const int rank = c.has_input(4) ? 3 : 2;
  const Value x = c.input(0, rank);
  const Value stored = c.input(1, rank);
  const Value weights =
      transposed(b, b.cast(c.has_input(2) ? decoded_weights(c, stored, x.dim(-1)) : stored, x.dtype()));
  const DType result = c.dtype("output_type", x.dtype());
  if (!c.has_input(4)) return b.matmul(x, weights, result);
  const Value chosen = b.gather(weights, checked_position(b, c.input(4, 2), weights.dim(0)), 0);
  return drop_axes(b, b.matmul(insert_axis(b, x, 2), chosen, result), {2});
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
  table.add("ingot.Linear", linear);
}

}  // namespace ingot::lowering
