#include "lower/data/slicing.h"

#include "lower/idioms.h"

namespace ingot::lowering {

std::vector<Value> split_into(Builder& b, Value x, int axis, const std::vector<Dim>& lengths) {
  Dim total = 0;
  for (const Dim& length : lengths) total += length;
  INGOT_REQUIRE(decide_equal(total, x.dim(axis)), "the lengths {} do not add up to axis {} of {}",
                samples(lengths), axis, x.type());
  std::vector<Value> parts;
  Dim start = 0;
  for (const Dim& length : lengths) {
    parts.push_back(b.slice(x, axis, start, length));
    start += length;
  }
  return parts;
}

namespace {

/// A slice's bound, counted from the front and clamped to [low, high].
Dim slice_bound(const Dim& given, const Dim& size, const Dim& low, const Dim& high) {
  // Exporters write "to the end" as the limit of int32 or int64, and the latter would overflow in a sum.
  constexpr std::int64_t endless = std::int64_t{1} << 61;
  if (given.is_constant() && given.sample() >= endless) return high;
  if (given.is_constant() && given.sample() <= -endless) return low;
  return decide_less(given, 0) ? decide_max(given + size, low) : decide_min(given, high);
}

Value slice_axis(Builder& b, Value x, int axis, const Dim& start, const Dim& end, std::int64_t step) {
  INGOT_REQUIRE(step != 0, "the step on axis {} is zero", axis);
  const Dim size = x.dim(axis);
  if (size == 0) return x;
  step = std::clamp(step, -(std::int64_t{1} << 61), std::int64_t{1} << 61);
  const Dim high = step > 0 ? size : size - 1;
  const Dim first = slice_bound(start, size, 0, high);
  const Dim last = slice_bound(end, size, step > 0 ? 0 : -1, high);
  const Dim distance = step > 0 ? last - first : first - last;
  if (!decide_less(0, distance)) return b.slice(x, axis, 0, 0);
  // A step this long takes one element, and would overflow a stride.
  if (std::abs(step) > INT32_MAX && !decide_less(std::abs(step), distance)) return b.slice(x, axis, first, 1);
  return b.slice(x, axis, first, ceil_div(distance, std::abs(step)), step);
}

Value slice(Context& c) {
  Value x = c.input(0);
  const std::optional<Shape> starts = c.sizes_from(1, "starts");
  const std::optional<Shape> ends = c.sizes_from(2, "ends");
  INGOT_REQUIRE(starts && ends, "the starts and ends are missing");
  const std::size_t count = starts->size();
  const std::optional<Shape> given_axes = c.sizes_from(3, "axes");
  const std::vector<int> axes =
      given_axes ? normalized_axes(*given_axes, x.rank()) : axis_range(0, static_cast<int>(count));
  const Extents steps = c.has_input(4) ? c.integers_of(c.input(4)) : Extents(count, 1);
  INGOT_REQUIRE(ends->size() == count && axes.size() == count && steps.size() == count && count <= x.rank(),
                "{} cannot be sliced by {} starts, {} ends, {} axes and {} steps", x.type(), count,
                ends->size(), axes.size(), steps.size());
  for (std::size_t i = 0; i < count; ++i) x = slice_axis(c.b, x, axes[i], (*starts)[i], (*ends)[i], steps[i]);
  return x;
}

void split(Context& c) {
  const Value x = c.input(0);
  const int axis = c.axis("axis", 0, x.rank());
  const int count = c.output_count();
  Shape lengths = c.sizes_from(1, "split").value_or(Shape());
  if (lengths.empty()) {
    INGOT_REQUIRE(c.integer("num_outputs", count) == count, "num_outputs is {}, but it has {} outputs",
                  c.integer("num_outputs"), count);
    const Dim most =
        c.opset < 18 ? divided(x.dim(axis), count, "the size of the axis") : ceil_div(x.dim(axis), count);
    Dim rest = x.dim(axis);
    for (int i = 0; i < count; ++i) {
      lengths.push_back(i + 1 < count ? decide_min(most, rest) : rest);
      rest = rest - lengths.back();
    }
  }
  INGOT_REQUIRE(std::ssize(lengths) == count, "it has {} outputs, but the lengths {}", count,
                samples(lengths));
  const std::vector<Value> parts = split_into(c.b, x, axis, lengths);
  for (int i = 0; i < count; ++i) c.set_output(i, parts[i]);
}

Value concat(Context& c) {
  const int axis = c.axis("axis", c.opset < 4 ? std::optional(1) : std::nullopt, c.input(0).rank());
  return c.b.concat(c.inputs(), axis);
}

/// Extends an axis with its own elements. The amounts are not negative.
Value extend_axis(Builder& b, Value x, int axis, const Dim& before, const Dim& after,
                  const std::string& mode) {
  if (before == 0 && after == 0) return x;
  const Dim size = x.dim(axis);
  INGOT_REQUIRE(size != 0, "cannot pad axis {} of {} in mode '{}', as it is empty", axis, x.type(), mode);
  Value index = b.sub(positions(b, size + before + after), b.size(before));
  if (mode == "edge" || decide_equal(size, 1)) {
    index = clamped(b, index, 0, b.size(size - 1));
  } else if (mode == "wrap") {
    index = floored_remainder(b, index, b.size(size));
  } else {
    const Value period = b.size(2 * size - 2);
    index = b.map(Fn::rem, b.map(Fn::abs, index), period);
    index = b.min(index, b.sub(period, index));
  }
  return b.gather(x, index, axis);
}

Value pad(Context& c) {
  Builder& b = c.b;
  Value x = c.input(0);
  const std::string mode = c.choice("mode", {"constant", "reflect", "edge", "wrap"});
  const std::optional<Shape> pads = c.sizes_from(1, c.opset < 2 ? "paddings" : "pads");
  const std::vector<int> axes =
      c.has_input(3) ? normalized_axes(c.sizes_of(c.input(3)), x.rank()) : axis_range(0, x.rank());
  INGOT_REQUIRE(pads && pads->size() == 2 * axes.size(), "{} axes need {} pads, not {}", axes.size(),
                2 * axes.size(), pads.value_or(Shape()));

  op::Pad growth{Shape(x.rank(), 0), Shape(x.rank(), 0)};
  op::Slice crop{Shape(x.rank(), 0), Extents(x.rank(), 1), x.shape()};
  for (std::size_t i = 0; i < axes.size(); ++i) {
    const int axis = axes[i];
    const Dim& before = (*pads)[i];
    const Dim& after = (*pads)[i + axes.size()];
    growth.before[axis] = decide_max(before, 0);
    growth.after[axis] = decide_max(after, 0);
    crop.starts[axis] = growth.before[axis] - before;
    crop.shape[axis] += before + after;
  }
  if (mode == "constant") {
    // Cropping comes last, as it may reach into the padding on the other side.
    const bool has_fill = c.has_input(2) && !is_empty(c.input(2));
    const Value fill = has_fill ? c.scalar_input(2) : b.scalar(x.dtype(), c.real("value", 0));
    return b.emit(std::move(crop), {b.emit(std::move(growth), {x, fill})});
  }
  for (const int axis : axes) {
    x = b.slice(x, axis, crop.starts[axis], crop.shape[axis] - growth.before[axis] - growth.after[axis]);
    x = extend_axis(b, x, axis, growth.before[axis], growth.after[axis], mode);
  }
  return x;
}

Value center_crop_pad(Context& c) {
  Value x = c.input(0);
  const Shape sizes = c.sizes_of(c.input(1));
  const auto axes =
      c.has("axes") ? normalized_axes(to_shape(c.integers("axes")), x.rank()) : axis_range(0, x.rank());
  INGOT_REQUIRE(sizes.size() == axes.size(), "{} axes cannot take the sizes {}", axes.size(), sizes);
  for (std::size_t i = 0; i < axes.size(); ++i) {
    const Dim growth = sizes[i] - x.dim(axes[i]);
    const Dim before = decide_less(growth, 0) ? -floor_div(-growth, 2) : floor_div(growth, 2);
    x = padded(c.b, x, axes[i], before, growth - before);
  }
  return x;
}

}  // namespace

void add_slicing(OperatorTable& table) {
  table.add("Slice", slice);
  table.add("Split", split);
  table.add("Concat", concat);
  table.add("Pad", pad);
  table.add("CenterCropPad", center_crop_pad);
}

}  // namespace ingot::lowering
