// Canonicalises chains of views. Views of one kind merge, and a transpose crosses a reshape only if that lets
// two merge, which keeps the rules from undoing each other. Broadcasts sink below other work, so that it runs
// on fewer elements and other rules find a broadcast directly above its reader.
#include <algorithm>

#include "opt/match.h"
#include "opt/rules.h"

namespace ingot::opt {
namespace {

// reshape(reshape(x)) == reshape(x), and likewise for broadcasts
Replacement merge_equal_views(Builder& b, Value outer) {
  if (!outer.as<op::Reshape>() && !outer.as<op::Broadcast>()) return std::nullopt;
  const Value inner = outer.input(0);
  if (inner.node->op.index() != outer.node->op.index()) return std::nullopt;
  return b.emit(outer.node->op, {inner.input(0)});
}

// transpose(transpose(x, p), q) == transpose(x, p after q)
Replacement merge_transposes(Builder& b, Value value) {
  const auto* outer = value.as<op::Transpose>();
  const auto* inner = outer ? value.input(0).as<op::Transpose>() : nullptr;
  if (inner == nullptr) return std::nullopt;
  std::vector<int> permutation;
  for (const int axis : outer->permutation) permutation.push_back(inner->permutation[axis]);
  return b.transpose(value.input(0).input(0), std::move(permutation));
}

// slice(slice(x)) == slice(x)
Replacement merge_slices(Builder& b, Value value) {
  const auto* outer = value.as<op::Slice>();
  const auto* inner = outer ? value.input(0).as<op::Slice>() : nullptr;
  if (inner == nullptr || is_empty(value)) return std::nullopt;
  op::Slice both = *outer;
  for (int axis = 0; axis < value.rank(); ++axis) {
    both.starts[axis] = inner->starts[axis] + outer->starts[axis] * inner->steps[axis];
    both.steps[axis] = value.dim(axis) == 1 ? 1 : (Dim(outer->steps[axis]) * inner->steps[axis]).sample();
  }
  return b.emit(std::move(both), {value.input(0).input(0)});
}

// slice(reshape(x)) == reshape(slice(x)), along a first axis that the reshape keeps, if the reshape merges
// the axes of a transpose. Each part of a packed q, k and v is then copied only if its own reader needs that.
Replacement slice_before_merge(Builder& b, Value value) {
  const auto* slice = value.as<op::Slice>();
  if (slice == nullptr || !value.input(0).as<op::Reshape>() || is_empty(value)) return std::nullopt;
  const Value merged = value.input(0);
  const Value x = merged.input(0);
  if (!x.as<op::Transpose>() || x.rank() <= merged.rank() || x.dim(0) != merged.dim(0)) return std::nullopt;
  for (int axis = 1; axis < value.rank(); ++axis) {
    if (value.dim(axis) != merged.dim(axis) || slice->steps[axis] != 1) return std::nullopt;
  }
  return b.reshape(b.slice(x, 0, slice->starts[0], value.dim(0), slice->steps[0]), value.shape());
}

// A transpose that moves only axes of size 1 == a reshape
Replacement transpose_of_unit_axes(Builder& b, Value value) {
  const auto* transpose = value.as<op::Transpose>();
  if (transpose == nullptr) return std::nullopt;
  std::vector<int> moved = transpose->permutation;
  std::erase_if(moved, [&](int axis) { return value.input(0).dim(axis) == 1; });
  if (!std::ranges::is_sorted(moved)) return std::nullopt;
  return b.reshape(value.input(0), value.shape());
}

/// For transpose(reshape(x)), the transpose of x that puts the elements in the same order. There is one if
/// each group of the reshape moves as a whole.
std::optional<std::vector<int>> permutation_before_reshape(Value transposed) {
  const Value reshaped = transposed.input(0);
  const Shape& source = reshaped.input(0).shape();
  if (is_empty(reshaped)) return std::nullopt;
  const std::vector<AxisGroup> groups = reshape_groups(source, reshaped.shape());
  std::vector<int> order = transposed.as<op::Transpose>()->permutation;
  std::erase_if(order, [&](int axis) { return reshaped.dim(axis) == 1; });

  std::vector<int> permutation;
  for (auto next = order.begin(); next != order.end();) {
    const auto group = std::ranges::find_if(groups, [&](const AxisGroup& candidate) {
      return !candidate.to.empty() && std::ssize(candidate.to) <= order.end() - next &&
             std::equal(candidate.to.begin(), candidate.to.end(), next);
    });
    if (group == groups.end()) return std::nullopt;
    permutation.insert(permutation.end(), group->from.begin(), group->from.end());
    next += std::ssize(group->to);
  }
  for (int axis = 0; axis < std::ssize(source); ++axis) {
    if (source[axis] != 1) continue;
    if (axis > std::ssize(permutation)) return std::nullopt;
    permutation.insert(permutation.begin() + axis, axis);
  }
  return permutation.size() == source.size() ? std::optional(permutation) : std::nullopt;
}

// transpose(reshape(x)) == reshape(transpose(x)), where that lets a view before or after them merge
Replacement transpose_before_reshape(Builder& b, Value value) {
  const Value transposed = value.as<op::Reshape>() ? value.input(0) : value;
  if (!transposed.as<op::Transpose>() || !transposed.input(0).as<op::Reshape>()) return std::nullopt;
  const Value x = transposed.input(0).input(0);
  if (value == transposed && !x.as<op::Transpose>() && !x.as<op::Broadcast>()) return std::nullopt;
  const std::optional<std::vector<int>> permutation = permutation_before_reshape(transposed);
  if (!permutation) return std::nullopt;
  return b.reshape(b.transpose(x, *permutation), value.shape());
}

// transpose(reshape(transpose(x))) == transpose(reshape(x)), if the reshape only splits axes
Replacement split_before_transpose(Builder& b, Value value) {
  if (!value.as<op::Transpose>() || !value.input(0).as<op::Reshape>() || is_empty(value)) return std::nullopt;
  const Value reshaped = value.input(0);
  const auto* inner = reshaped.input(0).as<op::Transpose>();
  if (inner == nullptr) return std::nullopt;
  // Each axis of the reshape, after the axis of x that it is a piece of. One of size 1 may go anywhere.
  std::vector<std::pair<int, int>> pieces;
  for (int axis = 0; axis < reshaped.rank(); ++axis) pieces.emplace_back(-1, axis);
  for (const AxisGroup& group : reshape_groups(reshaped.input(0).shape(), reshaped.shape())) {
    if (group.from.size() != 1) return std::nullopt;
    for (const int axis : group.to) pieces[axis].first = inner->permutation[group.from[0]];
  }
  std::ranges::sort(pieces);
  Shape shape;
  std::vector<int> order;
  for (const auto& piece : pieces) shape.push_back(reshaped.dim(order.emplace_back(piece.second)));
  const Value split = b.reshape(reshaped.input(0).input(0), std::move(shape));
  return b.emit(value.node->op, {b.transpose(split, inverse_permutation(order))});
}

/// The shape for x in reshape(broadcast(x)), if no group mixes repeated axes with others.
std::optional<Shape> shape_before_broadcast(Value reshaped) {
  const Value broadcast = reshaped.input(0);
  const Value x = broadcast.input(0);
  Shape shape = reshaped.shape();
  for (const AxisGroup& group : reshape_groups(broadcast.shape(), shape)) {
    const auto repeated = std::ranges::count_if(group.from, [&](int axis) { return x.dim(axis) == 1; });
    if (repeated == 0) continue;
    if (repeated != std::ssize(group.from)) return std::nullopt;
    for (const int axis : group.to) shape[axis] = 1;
  }
  return shape;
}

// view(broadcast(x)) == broadcast(view(x))
Replacement view_before_broadcast(Builder& b, Value view) {
  if (!is_view(view.node->op) || !view.input(0).as<op::Broadcast>() || is_empty(view)) return std::nullopt;
  const Value x = view.input(0).input(0);
  if (view.as<op::Transpose>()) return b.broadcast(b.emit(view.node->op, {x}), view.shape());
  if (const auto* slice = view.as<op::Slice>()) {
    op::Slice smaller = *slice;
    for (int axis = 0; axis < x.rank(); ++axis) {
      if (x.dim(axis) != 1) continue;
      smaller.starts[axis] = 0;
      smaller.steps[axis] = 1;
      smaller.shape[axis] = 1;
    }
    return b.broadcast(b.emit(std::move(smaller), {x}), view.shape());
  }
  const std::optional<Shape> shape = view.as<op::Reshape>() ? shape_before_broadcast(view) : std::nullopt;
  if (!shape) return std::nullopt;
  return b.broadcast(b.reshape(x, *shape), view.shape());
}

// broadcast(reshape(broadcast(x))) == reshape(broadcast(x)), if the later repeats fall between the reshape's
// groups. Upsampling one axis after another then takes one copy.
Replacement merge_repeats(Builder& b, Value value) {
  if (!value.as<op::Broadcast>() || !value.input(0).as<op::Reshape>() || is_empty(value)) return std::nullopt;
  const Value reshaped = value.input(0);
  const Value inner = reshaped.input(0);
  if (!inner.as<op::Broadcast>() || !has_one_use(reshaped)) return std::nullopt;
  Shape before;
  Shape after;
  int next = 0;
  const auto take_repeats_up_to = [&](int end) {
    for (; next < end; ++next) {
      before.emplace_back(1);
      after.push_back(value.dim(next));
    }
  };
  for (const AxisGroup& group : reshape_groups(inner.shape(), reshaped.shape())) {
    if (group.to.empty()) return std::nullopt;
    take_repeats_up_to(group.to.front());
    for (; next <= group.to.back(); ++next) {
      if (value.dim(next) != reshaped.dim(next)) return std::nullopt;
    }
    for (const int axis : group.from) {
      before.push_back(inner.input(0).dim(axis));
      after.push_back(inner.dim(axis));
    }
  }
  take_repeats_up_to(value.rank());
  return b.reshape(b.broadcast(b.reshape(inner.input(0), before), after), value.shape());
}

// f(broadcast(x), broadcast(y)) == broadcast(f(x, y)), on the axes that every operand repeats along
Replacement compute_before_broadcast(Builder& b, Value value) {
  const bool is_pointwise = value.as<op::Elementwise>() || value.as<op::Cast>() || value.as<op::Bitcast>() ||
                            value.as<op::Quantize>() || value.as<op::Dequantize>() ||
                            value.as<op::CheckIndex>();
  if (!is_pointwise) return std::nullopt;
  for (const Value& input : value.node->inputs) {
    if (!input.as<op::Broadcast>()) return std::nullopt;
  }
  Shape shape(value.rank(), 1);
  for (const Value& input : value.node->inputs) {
    for (int axis = 0; axis < value.rank(); ++axis) {
      if (input.input(0).dim(axis) != 1) shape[axis] = value.dim(axis);
    }
  }
  if (shape == value.shape()) return std::nullopt;
  std::vector<Value> operands;
  for (const Value& input : value.node->inputs) operands.push_back(b.broadcast(input.input(0), shape));
  return b.broadcast(b.emit(value.node->op, std::move(operands)), value.shape());
}

// gather(x, broadcast(i)) == broadcast(gather(x, i))
Replacement gather_before_broadcast(Builder& b, Value value) {
  if (!value.as<op::Gather>() || !value.input(1).as<op::Broadcast>()) return std::nullopt;
  return b.broadcast(b.emit(value.node->op, {value.input(0), value.input(1).input(0)}), value.shape());
}

}  // namespace

Rules view_rules() {
  return {merge_equal_views,
          merge_transposes,
          merge_slices,
          slice_before_merge,
          transpose_of_unit_axes,
          view_before_broadcast,
          transpose_before_reshape,
          compute_before_broadcast,
          gather_before_broadcast,
          split_before_transpose,
          merge_repeats};
}

}  // namespace ingot::opt
