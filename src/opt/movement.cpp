// Removes data movement. Indices that are affine in their position, which match.h calls ramps, turn a gather
// into a slice, and intervals on indices prove bounds checks idle. Slices look through concats, and padding
// moves into the convolution or pool that reads it.
#include <algorithm>
#include <cmath>

#include "base/elements.h"
#include "opt/match.h"
#include "opt/rules.h"

namespace ingot::opt {
namespace {

/// Rules look inside a Concat only up to this many parts, so that chains of them take linear time.
constexpr std::size_t most_parts = 256;

// gather(x, [a, a + d, a + 2d, ...]) == slice(x), in the shape of the indices
Replacement gather_as_slice(Builder& b, Value value) {
  const auto* gather = value.as<op::Gather>();
  const std::optional<Ramp> ramp = gather ? as_flat_ramp(value.input(1)) : std::nullopt;
  if (!ramp) return std::nullopt;
  const Dim count = value.input(1).type().elements();
  if (ramp->steps[0] == 0 && count != 1) return std::nullopt;
  return b.reshape(b.slice(value.input(0), gather->axis, ramp->offset, count, ramp->steps[0].sample()),
                   value.shape());
}

/// Bounds on the elements of an integer value. Either may be unknown.
struct Bounds {
  std::optional<Dim> lowest;
  std::optional<Dim> highest;
};

Bounds ramp_bounds(Value value) {
  const std::optional<Ramp> flat = as_flat_ramp(value);
  const std::optional<Ramp> ramp = flat ? flat : as_ramp(value);
  if (!ramp || !is_static(ramp->steps)) return {};
  const Shape shape = flat ? Shape{value.type().elements()} : value.shape();
  Bounds bounds{ramp->offset, ramp->offset};
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    *(ramp->steps[axis].sample() < 0 ? bounds.lowest : bounds.highest) +=
        (shape[axis] - 1) * ramp->steps[axis];
  }
  return bounds;
}

/// The bounds of min(a, b) or max(a, b). One operand's bound is enough on the side that it limits.
Bounds clamp_bounds(const Bounds& a, const Bounds& b, bool is_min) {
  const auto chosen = [&](const std::optional<Dim>& x, const std::optional<Dim>& y, bool one_is_enough) {
    if (x && y && is_at_most(*x, *y)) return is_min ? x : y;
    if (x && y && is_at_most(*y, *x)) return is_min ? y : x;
    return !one_is_enough ? std::nullopt : y ? y : x;
  };
  return {chosen(a.lowest, b.lowest, !is_min), chosen(a.highest, b.highest, is_min)};
}

Bounds bounds_of(Value value, int depth) {
  value = view_chain(value).source;
  if (const Weight* tensor = constant_of(value); tensor != nullptr && tensor->elements() > 0) {
    const auto [lowest, highest] = std::ranges::minmax(tensor->to_integers());
    // Far ends, as in an open clamp, bound nothing, and arithmetic on them would overflow.
    constexpr std::int64_t far = std::int64_t{1} << 60;
    return lowest > -far && highest < far ? Bounds{lowest, highest} : Bounds{};
  }
  if (const auto* check = value.as<op::CheckIndex>()) return {0, check->limit - 1};
  if (value.as<op::Sort>() && value.index == 1) return {0, value.input(0).dim(-1) - 1};
  if (value.as<op::Compact>() && value.index == 0) return {0, value.dim(0) - 1};
  if (value.as<op::Cast>() && !is_float(value.input(0).dtype()) && bits_of(value.input(0).dtype()) <= 16) {
    const DType type = value.input(0).dtype();
    return {std::llround(lowest_value(type)), std::llround(largest_value(type))};
  }
  if (depth > 0 && (value.is(Fn::min) || value.is(Fn::max))) {
    return clamp_bounds(bounds_of(value.input(0), depth - 1), bounds_of(value.input(1), depth - 1),
                        value.is(Fn::min));
  }
  return ramp_bounds(value);
}

// check_index(i) == i, if i is always in range
Replacement drop_index_check(Builder&, Value value) {
  const auto* check = value.as<op::CheckIndex>();
  if (check == nullptr) return std::nullopt;
  const auto fits = [&](const Bounds& bounds) {
    return bounds.lowest && bounds.highest && is_at_most(0, *bounds.lowest) &&
           is_at_most(*bounds.highest, check->limit - 1);
  };
  // A slice of a ramp has tighter bounds than the whole, but they may be symbolic where the whole's are not.
  const Value indices = value.input(0);
  return fits(bounds_of(indices, /*depth=*/2)) || fits(ramp_bounds(indices)) ? Replacement(indices)
                                                                             : std::nullopt;
}

// i <= j is a constant if their ranges do not overlap. Exporters spell a mask of all ones as 0 <= position.
Replacement compare_by_bounds(Builder& b, Value value) {
  if (!(value.is(Fn::less) || value.is(Fn::less_equal)) || value.input(0).dtype() != DType::i64)
    return std::nullopt;
  const Bounds left = ramp_bounds(value.input(0));
  const Bounds right = left.lowest ? ramp_bounds(value.input(1)) : Bounds{};
  if (!right.lowest) return std::nullopt;
  const int gap = value.is(Fn::less) ? 1 : 0;
  if (is_at_most(*left.highest + gap, *right.lowest)) return b.full(DType::boolean, value.shape(), 1);
  if (is_at_most(*right.highest + 1 - gap, *left.lowest)) return b.full(DType::boolean, value.shape(), 0);
  return std::nullopt;
}

// slice(concat(x, y, z)) == slice(y), or slice(concat(y, z)) if nothing else reads x there
Replacement slice_of_concat(Builder& b, Value value) {
  const auto* slice = value.as<op::Slice>();
  const auto* concat = slice ? value.input(0).as<op::Concat>() : nullptr;
  if (concat == nullptr || is_empty(value) || value.input(0).node->inputs.size() > most_parts)
    return std::nullopt;
  const int axis = concat->axis;
  Dim low = slice->starts[axis];
  Dim high = low + (value.dim(axis) - 1) * slice->steps[axis];
  if (slice->steps[axis] < 0) std::swap(low, high);

  const std::vector<Value>& parts = value.input(0).node->inputs;
  std::size_t first = 0;
  std::size_t last = parts.size() - 1;
  Dim first_start = 0;
  Dim end = 0;
  for (std::size_t i = 0; i < last; ++i) {
    end += parts[i].dim(axis);
    if (is_at_most(end, low)) {
      first = i + 1;
      first_start = end;
    } else if (is_at_most(high + 1, end)) {
      last = i;
    }
  }
  const std::size_t count = last - first + 1;
  if (count == parts.size() || (count > 1 && !has_one_use(value.input(0)))) return std::nullopt;
  op::Slice moved = *slice;
  moved.starts[axis] = moved.starts[axis] - first_start;
  return b.emit(std::move(moved), {b.concat({&parts[first], &parts[last] + 1}, axis)});
}

// concat(concat(x, y), z) == concat(x, y, z)
Replacement flatten_concats(Builder& b, Value value) {
  const auto* concat = value.as<op::Concat>();
  if (concat == nullptr) return std::nullopt;
  std::vector<Value> parts;
  for (const Value& part : value.node->inputs) {
    const auto* inner = part.as<op::Concat>();
    if (inner && *inner == *concat && has_one_use(part) && part.node->inputs.size() < most_parts) {
      parts.insert(parts.end(), part.node->inputs.begin(), part.node->inputs.end());
    } else {
      parts.push_back(part);
    }
  }
  if (parts == value.node->inputs) return std::nullopt;
  return b.concat(std::move(parts), concat->axis);
}

/// Whether `next` takes up along `axis` where `slice` leaves off.
bool continues(const op::Slice& slice, const op::Slice& next, int axis) {
  std::vector<Dim> starts = slice.starts;
  starts[axis] += slice.shape[axis] * slice.steps[axis];
  return slice.steps == next.steps && starts == next.starts;
}

// concat(x[a:b], x[b:c], y) == concat(x[a:c], y)
Replacement merge_adjacent_slices(Builder& b, Value value) {
  const auto* concat = value.as<op::Concat>();
  if (concat == nullptr) return std::nullopt;
  const std::vector<Value>& parts = value.node->inputs;
  std::vector<Value> merged;
  for (std::size_t i = 0; i < parts.size();) {
    const Value first = parts[i++];
    merged.push_back(first);
    if (!first.as<op::Slice>()) continue;
    op::Slice whole = *first.as<op::Slice>();
    for (; i < parts.size(); ++i) {
      const auto* next = parts[i].as<op::Slice>();
      if (next == nullptr || parts[i].input(0) != first.input(0) || !continues(whole, *next, concat->axis))
        break;
      whole.shape[concat->axis] += next->shape[concat->axis];
    }
    if (whole.shape != first.shape()) merged.back() = b.emit(std::move(whole), {first.input(0)});
  }
  if (merged.size() == parts.size()) return std::nullopt;
  return b.concat(std::move(merged), concat->axis);
}

// pad(pad(x, c), c) == pad(x, c)
Replacement merge_pads(Builder& b, Value value) {
  const auto* outer = value.as<op::Pad>();
  const auto* inner = outer ? value.input(0).as<op::Pad>() : nullptr;
  if (inner == nullptr || value.input(0).input(1) != value.input(1)) return std::nullopt;
  op::Pad both = *outer;
  for (int axis = 0; axis < value.rank(); ++axis) {
    both.before[axis] += inner->before[axis];
    both.after[axis] += inner->after[axis];
  }
  return b.emit(std::move(both), value.input(0).node->inputs);
}

// pad(cast(x)) == cast(pad(x)), if x's type holds the fill. The cast then fuses with what follows.
Replacement pad_before_cast(Builder& b, Value value) {
  if (!value.as<op::Pad>() || !value.input(0).as<op::Cast>() || !has_one_use(value.input(0)))
    return std::nullopt;
  const Value cast = value.input(0);
  const Value x = cast.input(0);
  const std::optional<double> fill = scalar_of(value.input(1));
  if (!fill || !std::isfinite(*fill)) return std::nullopt;
  const double held = rounded_to(x.dtype(), *fill);
  if (held != *fill || std::signbit(held) != std::signbit(*fill)) return std::nullopt;
  return b.emit(cast.node->op, {b.emit(value.node->op, {x, b.scalar(x.dtype(), *fill)})});
}

// conv(pad(x, 0)) == conv(x) with more padding of its own, and likewise for a pool padded with its identity
Replacement pad_into_window(Builder& b, Value value) {
  const auto* conv = value.as<op::Conv>();
  const auto* pool = value.as<op::Pool>();
  if (pool == nullptr && (conv == nullptr || conv->transposed)) return std::nullopt;
  const Value x = value.input(0);
  const Value padded = x.as<op::Cast>() && conv != nullptr && has_one_use(x) ? x.input(0) : x;
  const auto* pad = padded.as<op::Pad>();
  if (pad == nullptr || scalar_of(padded.input(1)) != (pool ? identity_of(pool->combine) : 0) ||
      padded.dim(0) != padded.input(0).dim(0) || padded.dim(1) != padded.input(0).dim(1)) {
    return std::nullopt;
  }
  Op op = value.node->op;
  std::vector<WindowAxis>& window = pool ? std::get<op::Pool>(op).window : std::get<op::Conv>(op).window;
  for (std::size_t i = 0; i < window.size(); ++i) window[i].pad += pad->before[i + 2];
  std::vector<Value> operands = value.node->inputs;
  operands[0] = padded == x ? padded.input(0) : b.emit(x.node->op, {padded.input(0)});
  return b.emit(std::move(op), std::move(operands));
}

}  // namespace

Rules movement_rules() {
  return {gather_as_slice,       drop_index_check, compare_by_bounds, slice_of_concat, flatten_concats,
          merge_adjacent_slices, merge_pads,       pad_before_cast,   pad_into_window};
}

}  // namespace ingot::opt
