#pragma once

#include <array>
#include <optional>
#include <utility>
#include <vector>

#include "ir/builder.h"

/// What rules ask of values. Nothing here records a guard.
namespace ingot::opt {

inline bool has_one_use(Value value) { return value.node->uses == 1; }

/// The operand if `value` is a Broadcast, and otherwise `value`.
Value unbroadcast(Value value);
/// `value` without the casts between float types of 16 bits or more that made it.
Value uncast(Value value);
/// The weight of a Constant, or null.
const Weight* constant_of(Value value);
/// The number in a constant of one element, or in a broadcast of one.
std::optional<double> scalar_of(Value value);
/// The elements along `axis` of a constant, or of a broadcast of one, that varies along no other axis.
std::optional<std::vector<double>> channel_values(Value value, int axis);
/// A constant that holds `values` along `axis`, broadcast to `type`.
Value channel_constant(Builder& builder, const std::vector<double>& values, const TensorType& type, int axis);

/// The operands of a binary node in both orders.
std::array<std::pair<Value, Value>, 2> either_order(Value value);

/// x * factor, for a number that a product or a quotient applies.
struct Scaled {
  Value x;
  double factor = 1;
};
std::optional<Scaled> as_scaled(Value value);

/// Of either sign. Scaling by such a number rounds nothing.
bool is_power_of_two(double number);

/// Whether a constant that an exporter rounded to `type` stands for `exact`.
bool is_close(double value, double exact, DType type);

/// The number that a Dim always is.
std::optional<std::int64_t> known_number(const Dim& dim);
/// True only if a <= b whatever the symbols' values.
bool is_at_most(const Dim& a, const Dim& b);

/// An int64 tensor whose element at (i0, i1, ...) is offset + i0 * steps[0] + i1 * steps[1] + ...
struct Ramp {
  Dim offset;
  /// 0 on an axis of size 1.
  std::vector<Dim> steps;
};
std::optional<Ramp> as_ramp(Value value);
/// The ramp of one axis that holds a value's elements in row-major order, if its step is a constant.
std::optional<Ramp> as_flat_ramp(Value value);
/// What the node `view` makes of a ramp that is its operand.
std::optional<Ramp> viewed_ramp(Ramp ramp, Value view);

/// Axes of two shapes that a reshape maps onto each other. Axes of size 1 are in no group.
struct AxisGroup {
  std::vector<int> from;
  std::vector<int> to;
};
/// The finest such groups, in order, for shapes with the same positive number of elements.
std::vector<AxisGroup> reshape_groups(const Shape& from, const Shape& to);

/// The views that lead from `source` to a value, in the order applied.
struct ViewChain {
  Value source;
  std::vector<const Node*> views;

  /// The same views of another value with the source's shape.
  Value applied_to(Builder& builder, Value other) const;
};
/// Looks back a few views only, so that a long chain of them costs linear time.
ViewChain view_chain(Value value);

}  // namespace ingot::opt
