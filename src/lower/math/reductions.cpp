#include "lower/math/reductions.h"

#include <algorithm>

#include "lower/idioms.h"

namespace ingot::lowering {

Value position_of_extreme(Builder& b, Combine combine, Value x, int axis, bool takes_last) {
  Value is_extreme = b.equal(x, b.reduce(combine, x, {axis}));
  if (is_float(x.dtype())) is_extreme = either(b, is_extreme, b.map(Fn::is_nan, x));
  // The fallback is in range, so that the result is a safe index whatever the arithmetic gave.
  const Value fallback = b.size(takes_last ? 0 : x.dim(axis) - 1);
  const Value candidates = b.select(is_extreme, positions(b, x.dim(axis), axis, x.rank()), fallback);
  return b.reduce(takes_last ? Combine::max : Combine::min, candidates, {axis});
}

namespace {

using Axes = std::vector<int>;
/// Keeps the axes. The result may have a wider type.
using Reduction = Value (*)(Builder&, Value, const Axes&);

Value as_real(Builder& b, Value x) {
  return b.cast(x, is_float(x.dtype()) ? wide_type(x.dtype()) : DType::f64);
}

template <Combine combine>
Value plain(Builder& b, Value x, const Axes& axes) {
  return b.reduce(combine, x, axes);
}

Value sum_of_magnitudes(Builder& b, Value x, const Axes& axes) {
  return b.reduce(Combine::sum, b.map(Fn::abs, x), axes);
}

Value sum_of_squares(Builder& b, Value x, const Axes& axes) {
  x = widened(b, x);
  return b.reduce(Combine::sum, b.mul(x, x), axes);
}

Value length(Builder& b, Value x, const Axes& axes) {
  return b.map(Fn::sqrt, sum_of_squares(b, as_real(b, x), axes));
}
Value log_sum(Builder& b, Value x, const Axes& axes) {
  return b.map(Fn::log, b.reduce(Combine::sum, as_real(b, x), axes));
}

Value finite_or_zero(Builder& b, Value x) { return masked(b, b.less(b.map(Fn::abs, x), infinity), x); }

Value log_sum_exp(Builder& b, Value x, const Axes& axes) {
  x = as_real(b, x);
  const Value shift = finite_or_zero(b, b.reduce(Combine::max, x, axes));
  return b.add(log_sum(b, b.map(Fn::exp, b.sub(x, shift)), axes), shift);
}

template <Reduction reduction>
Value reduce(Context& c) {
  const Value x = c.input(0);
  Axes axes;
  for (const Dim& axis : c.sizes_from(1, "axes").value_or(Shape()))
    axes.push_back(normalized_axis(axis.fix(), x.rank()));
  std::ranges::sort(axes);
  axes.erase(std::unique(axes.begin(), axes.end()), axes.end());
  if (axes.empty() && !c.flag("noop_with_empty_axes")) axes = axis_range(0, x.rank());
  const Value result = c.b.cast(reduction(c.b, x, axes), x.dtype());
  return c.flag("keepdims", true) ? result : drop_axes(c.b, result, axes);
}

template <Combine combine>
Value arg_extreme(Context& c) {
  const Value x = c.input(0);
  const int axis = c.axis("axis", 0, x.rank());
  INGOT_REQUIRE(x.dim(axis) != 0, "axis {} of {} is empty", axis, x.type());
  const Value result = position_of_extreme(c.b, combine, x, axis, c.flag("select_last_index"));
  return c.flag("keepdims", true) ? result : drop_axes(c.b, result, {axis});
}

template <Combine combine>
Value cumulative(Context& c) {
  Builder& b = c.b;
  Value x = c.input(0);
  const int axis = normalized_axis(c.size_of(c.input(1)).fix(), x.rank());
  if (c.flag("reverse")) x = reversed(b, x, axis);
  if (c.flag("exclusive")) x = padded(b, x, axis, 1, -1, identity_of(combine));
  x = running(b, combine, x, axis);
  return c.flag("reverse") ? reversed(b, x, axis) : x;
}

Value log_add_exp(Builder& b, Value first, Value second) {
  const Value larger = b.max(first, second);
  // Equal infinities have no difference, and are their own result.
  const Value gap =
      masked(b, b.less(b.map(Fn::abs, larger), infinity), b.sub(b.min(first, second), larger), -infinity);
  return b.add(larger, b.map(Fn::log1p, b.map(Fn::exp, gap)));
}

/// No one shift keeps every prefix in range, so prefixes are joined pairwise, doubling their reach each
/// round.
Value log_cumulative_sum_exp(Context& c) {
  Builder& b = c.b;
  Value x = widened(b, c.input(0));
  const int axis = c.axis("axis", 0, x.rank());
  for (std::int64_t reach = 1; decide_less(reach, x.dim(axis)); reach *= 2) {
    x = log_add_exp(b, x, padded(b, x, axis, reach, -reach, -infinity));
  }
  return b.cast(x, c.input(0).dtype());
}

Value negative_log_likelihood(Context& c, Value log_probabilities) {
  Builder& b = c.b;
  const Value x = widened(b, log_probabilities);
  require_rank_from(x, 2);
  require_shape(c.input(1), joined({x.dim(0)}, subshape(x.shape(), 2, x.rank())), "the targets");
  Value targets = b.cast(c.input(1), DType::i64);
  Value counts = b.full(DType::boolean, targets.shape(), 1);
  if (c.has("ignore_index")) counts = negated(b, b.equal(targets, b.size(c.integer("ignore_index"))));
  targets = b.checked_index(masked(b, counts, targets), x.dim(1));

  Value weights = b.cast(counts, x.dtype());
  if (c.has_input(2)) {
    require_shape(c.input(2), {x.dim(1)}, "the weights");
    weights = masked(b, counts, b.gather(widened(b, c.input(2)), targets, 0));
  }
  const Value chosen = drop_axes(b, take_along(b, x, insert_axis(b, targets, 1), 1), {1});
  Value loss = masked(b, counts, b.mul(b.map(Fn::neg, chosen), weights));

  const auto total = [&](Value terms) {
    return b.reshape(b.reduce(Combine::sum, terms, axis_range(0, terms.rank())), {});
  };
  const std::string reduction = c.choice("reduction", {"mean", "sum", "none"});
  if (reduction != "none") loss = total(loss);
  if (reduction == "mean") loss = b.div(loss, total(weights));
  return b.cast(loss, c.input(0).dtype());
}

void softmax_cross_entropy(Context& c) {
  const Value log_probabilities = c.b.emit(op::Softmax{.axis = 1, .log = true}, {widened(c.b, c.input(0))});
  c.set_output(0, negative_log_likelihood(c, log_probabilities));
  c.set_output(1, c.b.cast(log_probabilities, c.input(0).dtype()));
}

}  // namespace

void add_reductions(OperatorTable& table) {
  table.add("ReduceSum", reduce<plain<Combine::sum>>);
  table.add("ReduceProd", reduce<plain<Combine::product>>);
  table.add("ReduceMin", reduce<plain<Combine::min>>);
  table.add("ReduceMax", reduce<plain<Combine::max>>);
  table.add("ReduceMean", reduce<mean>);
  table.add("ReduceL1", reduce<sum_of_magnitudes>);
  table.add("ReduceL2", reduce<length>);
  table.add("ReduceSumSquare", reduce<sum_of_squares>);
  table.add("ReduceLogSum", reduce<log_sum>);
  table.add("ReduceLogSumExp", reduce<log_sum_exp>);
  table.add("ArgMax", arg_extreme<Combine::max>);
  table.add("ArgMin", arg_extreme<Combine::min>);
  table.add("CumSum", cumulative<Combine::sum>);
  table.add("CumProd", cumulative<Combine::product>);
  table.add("ingot.CumMax", cumulative<Combine::max>);
  table.add("ingot.CumMin", cumulative<Combine::min>);
  table.add("LogCumSumExp", log_cumulative_sum_exp);
  table.add("NegativeLogLikelihoodLoss", +[](Context& c) { return negative_log_likelihood(c, c.input(0)); });
  table.add("SoftmaxCrossEntropyLoss", softmax_cross_entropy);
}

}  // namespace ingot::lowering
