#pragma once

#include <limits>

#include "lower/operators.h"

/// Short compositions of primitives that several families of operators use. Axes are not negative.
namespace ingot::lowering {

constexpr double infinity = std::numeric_limits<double>::infinity();

/// first, first + 1, ..., end - 1.
std::vector<int> axis_range(int first, int end);
/// Counts each axis from the front, and keeps their order. None may come twice.
std::vector<int> normalized_axes(std::span<const Dim> axes, int rank);
Shape subshape(const Shape& shape, int first, int end);
Shape joined(Shape front, const Shape& back);
void require_rank_from(Value x, int least);
/// Throws unless the value has this shape, which it guards. `what` names the value.
void require_shape(Value x, const Shape& shape, const char* what);
/// total / parts, which must be whole. `what` names the total.
Dim divided(const Dim& total, const Dim& parts, const char* what);

// Views.
Value flattened(Builder& b, Value x);
/// Replaces the axes from `first` up to `end` with axes of these sizes.
Value replace_axes(Builder& b, Value x, int first, int end, const Shape& sizes);
Value merge_axes(Builder& b, Value x, int first, int end);
Value insert_axis(Builder& b, Value x, int axis);
/// Drops axes of size 1.
Value drop_axes(Builder& b, Value x, const std::vector<int>& axes);
/// Position `index` of an axis, without that axis.
Value pick(Builder& b, Value x, int axis, const Dim& index);
/// Part `index` of `parts` equal ones.
Value chunk(Builder& b, Value x, int axis, int index, int parts);
Value reversed(Builder& b, Value x, int axis);
/// Swaps the last two axes.
Value transposed(Builder& b, Value x);
/// Gives x this rank, with its own axes from `axis` on and the rest of size 1.
Value placed(Builder& b, Value x, int axis, int rank);
/// Repeats each position of an axis in place: a, a, b, b.
Value repeat_each(Builder& b, Value x, int axis, const Dim& times);
/// 0, 1, ..., length - 1 along `axis`, in a tensor of this rank whose other axes have size 1.
Value positions(Builder& b, const Dim& length, int axis = 0, int rank = 1);

// Arithmetic.
/// float32 for a narrower float, and otherwise the type itself.
DType wide_type(DType type);
Value widened(Builder& b, Value x);
/// A size as a number of rank 0.
Value number(Builder& b, DType type, const Dim& size);
/// Adds no node for a factor of 1.
Value scaled(Builder& b, Value x, double factor);
/// x + bias along `axis`, or x if the bias is null.
Value with_bias(Builder& b, Value x, Value bias, int axis);
Value clamped(Builder& b, Value x, auto low, auto high) { return b.min(b.max(x, low), high); }
Value negated(Builder& b, Value condition);
Value both(Builder& b, Value first, Value second);
Value either(Builder& b, Value first, Value second);
/// x where the condition holds, and `fill` elsewhere.
Value masked(Builder& b, Value condition, Value x, double fill = 0);
/// Whether low <= x < end.
Value is_within(Builder& b, Value x, const Dim& low, const Dim& end);
/// The remainder of division rounding down, which has the divisor's sign.
Value floored_remainder(Builder& b, Value x, Value divisor);
/// Keeps the axes. The sum of 16-bit floats is held in float32, so that it cannot overflow.
Value mean(Builder& b, Value x, const std::vector<int>& axes);
/// An inclusive running reduction along any axis.
Value running(Builder& b, Combine combine, Value x, int axis);

// Movement.
/// A negative amount crops.
Value padded(Builder& b, Value x, int axis, const Dim& before, const Dim& after, double fill = 0);
/// Joins values of one shape along a new axis.
Value stacked(Builder& b, std::vector<Value> parts, int axis);
/// The row-major position in `shape` of coordinates that broadcast together.
Value linear_index(Builder& b, const std::vector<Value>& coordinates, const Shape& shape);
/// The row-major position in `shape` of each index along `axis`, whose other coordinates are its own.
Value linear_index_along(Builder& b, Value indices, int axis, const Shape& shape);
/// NumPy's take_along_axis, for indices that are in range.
Value take_along(Builder& b, Value x, Value indices, int axis);
/// Like `checked_index`, but a negative index is a fault too.
Value checked_position(Builder& b, Value indices, const Dim& limit);

}  // namespace ingot::lowering
