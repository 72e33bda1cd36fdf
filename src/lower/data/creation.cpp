#include <bit>
#include <cmath>
#include <numbers>

#include "base/hash.h"
#include "ir/random.h"
#include "lower/idioms.h"

namespace ingot::lowering {
namespace {

Value constant(Context& c) {
  Builder& b = c.b;
  if (c.has("sparse_value")) return b.constant(c.tensor("sparse_value"));
  if (c.has("value_float")) return b.scalar(DType::f32, c.real("value_float"));
  if (c.has("value_int")) return b.size(c.integer("value_int"));
  if (c.has("value_floats")) {
    const std::vector<double> values = c.reals("value_floats");
    return b.constant(Tensor::from_doubles(DType::f32, {std::ssize(values)}, values));
  }
  if (c.has("value_ints")) {
    const std::vector<std::int64_t> values = c.integers("value_ints");
    return b.constant(Tensor::from_integers(DType::i64, {std::ssize(values)}, values));
  }
  if (c.has("value_string") || c.has("value_strings")) fail<UnsupportedError>("Ingot has no strings");
  return b.constant(c.tensor("value").to_host());
}

Value constant_of_shape(Context& c) {
  const Shape shape = c.sizes_of(c.input(0));
  if (!c.has("value")) return c.b.full(DType::f32, shape, 0);
  const Tensor& value = c.tensor("value");
  INGOT_REQUIRE(value.elements() == 1, "the attribute 'value' must have one element, but is {}", value);
  return c.b.broadcast(c.b.constant(value.reshaped({})), shape);
}

Dim range_length(Context& c, Value start, Value limit, Value delta) {
  if (!is_float(start.dtype())) {
    const std::int64_t step = c.size_of(delta).fix();
    INGOT_REQUIRE(step != 0, "the step is zero");
    const Dim first = c.size_of(start);
    return decide_max(ceil_div(c.size_of(limit) - first, step), 0);
  }
  // Exporters count to a size through floats, and such a count can stay symbolic.
  if (limit.as<op::Cast>() && is_integer(limit.input(0).dtype()) && uniform_value(start) == 0 &&
      uniform_value(delta) == 1 && bits_of(limit.dtype()) >= 32) {
    return decide_max(c.size_of(limit.input(0)), 0);
  }
  const std::vector<double> values = c.reals_of(stacked(c.b, {start, limit, delta}, 0));
  double steps = (values[1] - values[0]) / values[2];
  if (start.dtype() != DType::f64) steps = static_cast<float>(steps);
  INGOT_REQUIRE(std::fabs(steps) < 0x1p62, "cannot count from {} to {} in steps of {}", values[0], values[1],
                values[2]);
  return static_cast<std::int64_t>(std::max(std::ceil(steps), 0.0));
}

Value range(Context& c) {
  Builder& b = c.b;
  const Value start = c.scalar_input(0);
  const Value delta = c.scalar_input(2);
  const Dim length = range_length(c, start, c.scalar_input(1), delta);
  Value values = b.cast(positions(b, length), wide_type(start.dtype()));
  if (uniform_value(delta) != 1) values = b.mul(values, widened(b, delta));
  if (uniform_value(start) != 0) values = b.add(values, widened(b, start));
  return b.cast(values, start.dtype());
}

/// Column minus row, for each element of the matrices in the last two axes.
Value diagonal_numbers(Builder& b, Value x) {
  require_rank_from(x, 2);
  return b.sub(positions(b, x.dim(-1), 1, 2), positions(b, x.dim(-2), 0, 2));
}

Value eye_like(Context& c) {
  const Value x = c.input(0, 2);
  return c.b.cast(c.b.equal(diagonal_numbers(c.b, x), c.b.size(c.integer("k", 0))),
                  c.dtype("dtype", x.dtype()));
}

Value triangle(Context& c) {
  Builder& b = c.b;
  const Value x = c.input(0);
  const Value diagonal = diagonal_numbers(b, x);
  const Value k = c.has_input(1) ? b.cast(c.scalar_input(1), DType::i64) : b.size(0);
  return masked(b, c.flag("upper", true) ? b.less_equal(k, diagonal) : b.less_equal(diagonal, k), x);
}

Value one_hot(Context& c) {
  Builder& b = c.b;
  const int rank = c.input(0).rank() + 1;
  const int axis = c.axis("axis", -1, rank);
  const Dim depth = c.size_of(b.cast(c.input(1), DType::i64));
  const Value values = c.input(2);
  require_shape(values, {2}, "the off and on values");
  Value indices = insert_axis(b, b.cast(c.input(0), DType::i64), axis);
  indices = b.select(b.less(indices, 0), b.add(indices, b.size(depth)), indices);
  return b.select(b.equal(indices, positions(b, depth, axis, rank)), pick(b, values, 0, 1),
                  pick(b, values, 0, 0));
}

/// float32 in [0, 1). Nodes with one seed draw the same numbers, and those without a seed each draw their
/// own, from the Program's seed.
Value unit_random(Context& c, const Shape& shape, std::uint64_t draw = 0) {
  std::uint64_t stream = 0;
  if (const auto seed = c.node.attributes.find("seed"); seed == c.node.attributes.end()) {
    stream = hash_combine(1, ++c.scope.session().random_streams);
    stream = hash_combine(stream, c.scope.session().options.seed.value_or(0));
    // A host may compile one model in parts, and the count starts again in each.
    for (const unsigned char letter : c.node.outputs.at(0)) stream = hash_combine(stream, letter);
    stream = hash_combine(stream, draw) & ~given_seed_bits;
  } else {
    const bool is_whole = std::holds_alternative<std::int64_t>(seed->second);
    stream = hash_combine(2, is_whole ? c.integer("seed") : std::bit_cast<std::uint64_t>(c.real("seed")));
    stream = hash_combine(stream, draw);
    if ((stream & given_seed_bits) == 0) ++stream;
  }
  return c.b.emit(op::Random{shape, stream}, {});
}

Value uniform(Context& c, const Shape& shape, DType type) {
  const double low = c.real("low", 0);
  const Value unit = c.b.cast(unit_random(c, shape), wide_type(type));
  return c.b.cast(c.b.add(c.b.mul(unit, c.real("high", 1) - low), low), type);
}

/// The Box-Muller transform. 1 - u is never zero, so every result is finite.
Value normal(Context& c, const Shape& shape, DType type) {
  Builder& b = c.b;
  const Value radius = b.map(Fn::sqrt, b.mul(b.map(Fn::log1p, b.map(Fn::neg, unit_random(c, shape, 0))), -2));
  const Value angle = b.mul(unit_random(c, shape, 1), 2 * std::numbers::pi);
  const Value standard = b.cast(b.mul(radius, b.map(Fn::cos, angle)), wide_type(type));
  return b.cast(b.add(scaled(b, standard, c.real("scale", 1)), c.real("mean", 0)), type);
}

using Distribution = Value (*)(Context&, const Shape&, DType);

Value drawn(Context& c, Distribution distribution, const Shape& shape, DType fallback) {
  const DType type = c.dtype("dtype", fallback);
  INGOT_REQUIRE(is_float(type), "it draws floats, not {}", type);
  return distribution(c, shape, type);
}

template <Distribution distribution>
Value random(Context& c) {
  INGOT_REQUIRE(c.has("shape"), "the attribute 'shape' is missing");
  return drawn(c, distribution, to_shape(c.integers("shape")), DType::f32);
}

template <Distribution distribution>
Value random_like(Context& c) {
  return drawn(c, distribution, c.input(0).shape(), c.input(0).dtype());
}

Value bernoulli(Context& c) {
  const Value chance = c.input(0);
  const Value hits = c.b.less(unit_random(c, chance.shape()), c.b.cast(chance, DType::f32));
  return c.b.cast(hits, c.dtype("dtype", chance.dtype()));
}

/// A sample's class is the number of running totals that its draw reaches.
Value multinomial(Context& c) {
  Builder& b = c.b;
  const Value logits = b.cast(c.input(0, 2), DType::f32);
  INGOT_REQUIRE(logits.dim(1) != 0, "{} has no classes to draw from", logits.type());
  const Value totals = insert_axis(b, running(b, Combine::sum, b.emit(op::Softmax{1}, {logits}), 1), 1);
  const Dim last = logits.dim(1) - 1;
  const Value draws =
      b.mul(unit_random(c, {logits.dim(0), c.positive("sample_size", 1), 1}), b.slice(totals, 2, last, 1));
  const Value reached = b.cast(b.less_equal(b.slice(totals, 2, 0, last), draws), DType::i64);
  return b.cast(drop_axes(b, b.reduce(Combine::sum, reached, {2}), {2}), c.dtype("dtype", DType::i32));
}

void dropout(Context& c) {
  Builder& b = c.b;
  const Value x = c.input(0);
  if (!c.has_input(2) || uniform_value(c.input(2)) == 0) {
    c.set_output(0, x);
    return c.set_output(1, b.full(c.opset < 10 ? x.dtype() : DType::boolean, x.shape(), 1));
  }
  const Value given = c.has_input(1) ? b.cast(c.scalar_input(1), DType::f32) : b.scalar(DType::f32, 0.5);
  const Value ratio = masked(b, c.scalar_input(2), given);
  const Value kept = b.less_equal(ratio, unit_random(c, x.shape()));
  const Value wide = widened(b, x);
  c.set_output(0, b.cast(masked(b, kept, b.div(wide, b.cast(b.sub(1, ratio), wide.dtype()))), x.dtype()));
  c.set_output(1, kept);
}

}  // namespace

void add_creation(OperatorTable& table) {
  table.add("Constant", constant);
  table.add("ConstantOfShape", constant_of_shape);
  table.add("Range", range);
  table.add("EyeLike", eye_like);
  table.add("Trilu", triangle);
  table.add("com.microsoft.Trilu", triangle);
  table.add("OneHot", one_hot);
  table.add("RandomUniform", random<uniform>);
  table.add("RandomUniformLike", random_like<uniform>);
  table.add("RandomNormal", random<normal>);
  table.add("RandomNormalLike", random_like<normal>);
  table.add("Bernoulli", bernoulli);
  table.add("Multinomial", multinomial);
  table.add("Dropout", dropout);
}

}  // namespace ingot::lowering
