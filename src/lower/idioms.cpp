#include "lower/idioms.h"

#include <algorithm>

namespace ingot::lowering {

std::vector<int> axis_range(int first, int end) {
  std::vector<int> axes;
  for (int axis = first; axis < end; ++axis) axes.push_back(axis);
  return axes;
}

std::vector<int> normalized_axes(std::span<const Dim> axes, int rank) {
  std::vector<int> result;
  for (const Dim& given : axes) {
    const int axis = normalized_axis(given.fix(), rank);
    INGOT_REQUIRE(std::ranges::count(result, axis) == 0, "the axes {} name axis {} twice", samples(axes),
                  axis);
    result.push_back(axis);
  }
  return result;
}

Shape subshape(const Shape& shape, int first, int end) {
  INGOT_REQUIRE(first >= 0 && first <= end && end <= std::ssize(shape), "the shape {} has too few axes",
                shape);
  return {shape.begin() + first, shape.begin() + end};
}

Shape joined(Shape front, const Shape& back) {
  front.insert(front.end(), back.begin(), back.end());
  return front;
}

void require_rank_from(Value x, int least) {
  INGOT_REQUIRE(x.rank() >= least, "expected a tensor of rank {} or more, but got {}", least, x.type());
}

void require_shape(Value x, const Shape& shape, const char* what) {
  INGOT_REQUIRE(std::ranges::equal(x.shape(), shape, decide_equal), "{} must have the shape {}, not {}", what,
                samples(shape), samples(x.shape()));
}

Dim divided(const Dim& total, const Dim& parts, const char* what) {
  INGOT_REQUIRE(parts.sample() > 0 && total.sample() % parts.sample() == 0, "{}, {}, is not a multiple of {}",
                what, total.sample(), parts.sample());
  Dim quotient = floor_div(total, parts);
  decide_equal(quotient * parts, total);
  return quotient;
}

Value flattened(Builder& b, Value x) { return b.reshape(x, {x.type().elements()}); }

Value replace_axes(Builder& b, Value x, int first, int end, const Shape& sizes) {
  return b.reshape(x,
                   joined(joined(subshape(x.shape(), 0, first), sizes), subshape(x.shape(), end, x.rank())));
}

Value merge_axes(Builder& b, Value x, int first, int end) {
  return replace_axes(b, x, first, end, {product(subshape(x.shape(), first, end))});
}

Value insert_axis(Builder& b, Value x, int axis) { return replace_axes(b, x, axis, axis, {1}); }

Value drop_axes(Builder& b, Value x, const std::vector<int>& axes) {
  Shape shape;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (std::ranges::count(axes, axis) == 0) shape.push_back(x.dim(axis));
  }
  return b.reshape(x, std::move(shape));
}

Value pick(Builder& b, Value x, int axis, const Dim& index) {
  return drop_axes(b, b.slice(x, axis, index, 1), {axis});
}

Value chunk(Builder& b, Value x, int axis, int index, int parts) {
  const Dim length = divided(x.dim(axis), parts, "the size of the axis to split");
  return b.slice(x, axis, length * index, length);
}

Value reversed(Builder& b, Value x, int axis) {
  return is_empty(x) ? x : b.slice(x, axis, x.dim(axis) - 1, x.dim(axis), -1);
}

Value transposed(Builder& b, Value x) { return b.move_axis(x, -1, -2); }

Value placed(Builder& b, Value x, int axis, int rank) {
  INGOT_REQUIRE(axis >= 0 && axis + x.rank() <= rank, "{} does not fit from axis {} of rank {}", x.type(),
                axis, rank);
  return b.reshape(x, joined(joined(Shape(axis, 1), x.shape()), Shape(rank - axis - x.rank(), 1)));
}

Value repeat_each(Builder& b, Value x, int axis, const Dim& times) {
  if (times == 1) return x;
  const Value spread = insert_axis(b, x, axis + 1);
  Shape shape = spread.shape();
  shape[axis + 1] = times;
  return merge_axes(b, b.broadcast(spread, shape), axis, axis + 2);
}

Value positions(Builder& b, const Dim& length, int axis, int rank) {
  return placed(b, b.emit(op::Iota{length}, {}), axis, rank);
}

DType wide_type(DType type) { return is_float(type) && bits_of(type) < 32 ? DType::f32 : type; }
Value widened(Builder& b, Value x) { return b.cast(x, wide_type(x.dtype())); }
Value number(Builder& b, DType type, const Dim& size) { return b.cast(b.size(size), type); }
Value scaled(Builder& b, Value x, double factor) { return factor == 1 ? x : b.mul(x, factor); }

Value with_bias(Builder& b, Value x, Value bias, int axis) {
  if (!bias) return x;
  require_shape(bias, {x.dim(axis)}, "the bias");
  return b.add(x, placed(b, bias, axis, x.rank()));
}

Value negated(Builder& b, Value condition) { return b.map(Fn::bit_not, condition); }
Value both(Builder& b, Value first, Value second) { return b.map(Fn::bit_and, first, second); }
Value either(Builder& b, Value first, Value second) { return b.map(Fn::bit_or, first, second); }

Value masked(Builder& b, Value condition, Value x, double fill) {
  return b.select(condition, x, b.scalar(x.dtype(), fill));
}

Value is_within(Builder& b, Value x, const Dim& low, const Dim& end) {
  return both(b, b.less_equal(number(b, x.dtype(), low), x), b.less(x, number(b, x.dtype(), end)));
}

Value floored_remainder(Builder& b, Value x, Value divisor) {
  const Value rest = b.map(Fn::rem, x, divisor);
  if (!is_signed(x.dtype())) return rest;
  const Value is_negative = b.less(divisor, 0);
  const Value has_wrong_sign = b.select(is_negative, b.less(0, rest), b.less(rest, 0));
  const Value result = b.select(has_wrong_sign, b.add(rest, divisor), rest);
  if (!is_float(x.dtype())) return result;
  return b.select(b.equal(rest, 0), masked(b, is_negative, b.scalar(x.dtype(), -0.0)), result);
}

Value mean(Builder& b, Value x, const std::vector<int>& axes) {
  Dim count = 1;
  for (const int axis : axes) count *= x.dim(axis);
  const Value wide =
      b.cast(x, is_integer(x.dtype()) && bits_of(x.dtype()) < 64 ? DType::i64 : wide_type(x.dtype()));
  const Value sum = b.reduce(Combine::sum, wide, axes);
  if (count == 0 && !is_float(x.dtype())) return b.cast(sum, x.dtype());
  return b.cast(b.div(sum, number(b, sum.dtype(), count)), x.dtype());
}

Value running(Builder& b, Combine combine, Value x, int axis) {
  return b.move_axis(b.emit(op::Scan{combine}, {b.move_axis(x, axis, -1)}), -1, axis);
}

Value padded(Builder& b, Value x, int axis, const Dim& before, const Dim& after, double fill) {
  op::Pad pad{Shape(x.rank(), 0), Shape(x.rank(), 0)};
  pad.before[axis] = decide_max(before, 0);
  pad.after[axis] = decide_max(after, 0);
  const Dim start = pad.before[axis] - before;
  const Dim length = x.dim(axis) + before + after;
  return b.slice(b.emit(std::move(pad), {x, b.scalar(x.dtype(), fill)}), axis, start, length);
}

Value stacked(Builder& b, std::vector<Value> parts, int axis) {
  for (Value& part : parts) part = insert_axis(b, part, axis);
  return b.concat(std::move(parts), axis);
}

Value linear_index(Builder& b, const std::vector<Value>& coordinates, const Shape& shape) {
  Value index = coordinates.at(0);
  for (std::size_t axis = 1; axis < coordinates.size(); ++axis) {
    index = b.add(b.mul(index, b.size(shape[axis])), coordinates[axis]);
  }
  return index;
}

Value linear_index_along(Builder& b, Value indices, int axis, const Shape& shape) {
  INGOT_REQUIRE(indices.rank() == std::ssize(shape),
                "the indices {} must have the rank of the data, whose shape is {}", indices.type(), shape);
  std::vector<Value> coordinates;
  for (int other = 0; other < indices.rank(); ++other) {
    INGOT_REQUIRE(other == axis || !decide_less(shape[other], indices.dim(other)),
                  "the indices {} are larger than the data, whose shape is {}, on axis {}", indices.type(),
                  shape, other);
    coordinates.push_back(other == axis ? indices : positions(b, indices.dim(other), other, indices.rank()));
  }
  return linear_index(b, coordinates, shape);
}

Value take_along(Builder& b, Value x, Value indices, int axis) {
  return b.gather(flattened(b, x), linear_index_along(b, indices, axis, x.shape()), 0);
}

Value checked_position(Builder& b, Value indices, const Dim& limit) {
  const Value wide = b.cast(indices, DType::i64);
  return b.checked_index(b.select(b.less(wide, 0), b.size(limit), wide), limit);
}

}  // namespace ingot::lowering
