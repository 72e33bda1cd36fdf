#include <algorithm>

#include "lower/idioms.h"

namespace ingot::lowering {
namespace {

constexpr int most_axes = 64;

void require_plausible_rank(std::size_t rank) {
  INGOT_REQUIRE(rank <= most_axes, "the result would have {} axes, and the limit is {}", rank, most_axes);
}

Value shape(Context& c) {
  const Value x = c.input(0);
  const auto bound = [&](std::int64_t axis) {
    return static_cast<int>(std::clamp<std::int64_t>(axis < 0 ? axis + x.rank() : axis, 0, x.rank()));
  };
  const int first = bound(c.integer("start", 0));
  const int end = std::max(first, bound(c.integer("end", x.rank())));
  return c.b.sizes(subshape(x.shape(), first, end), {end - first});
}

Value reshape(Context& c) {
  const Value x = c.input(0);
  const std::optional<Shape> given = c.sizes_from(1, "shape");
  INGOT_REQUIRE(given, "the shape is missing");
  require_plausible_rank(given->size());
  Shape shape = *given;
  std::optional<int> inferred;
  for (int axis = 0; axis < std::ssize(shape); ++axis) {
    if (decide_less(0, shape[axis])) continue;
    const std::int64_t code = shape[axis].fix();
    if (code == 0 && c.flag("allowzero")) {
      shape[axis] = 0;
    } else if (code == 0) {
      INGOT_REQUIRE(axis < x.rank(), "the shape {} copies axis {}, which {} lacks", samples(*given), axis,
                    x.type());
      shape[axis] = x.dim(axis);
    } else {
      INGOT_REQUIRE(code == -1 && !inferred, "the shape {} may have one -1 and no other negative size",
                    samples(*given));
      inferred = axis;
      shape[axis] = 1;
    }
  }
  if (inferred) {
    const Dim rest = product(shape);
    const Dim elements = x.type().elements();
    INGOT_REQUIRE(rest.sample() != 0 && elements.sample() % rest.sample() == 0, "cannot reshape {}{} to {}",
                  x.dtype(), samples(x.shape()), samples(*given));
    shape[*inferred] = floor_div(elements, rest);
  }
  return c.b.reshape(x, std::move(shape));
}

Value flatten_to_matrix(Context& c) {
  const Value x = c.input(0);
  const int axis = c.integer("axis", 1) == x.rank() ? x.rank() : c.axis("axis", 1, x.rank());
  return c.b.reshape(x,
                     {product(subshape(x.shape(), 0, axis)), product(subshape(x.shape(), axis, x.rank()))});
}

Value squeeze(Context& c) {
  const Value x = c.input(0);
  std::vector<int> axes = normalized_axes(c.sizes_from(1, "axes").value_or(Shape()), x.rank());
  for (const int axis : axes) {
    INGOT_REQUIRE(decide_equal(x.dim(axis), 1), "cannot remove axis {} of {}, whose size is not 1", axis,
                  x.type());
  }
  if (axes.empty()) {
    axes = axis_range(0, x.rank());
    std::erase_if(axes, [&](int axis) { return !decide_equal(x.dim(axis), 1); });
  }
  return drop_axes(c.b, x, axes);
}

Value unsqueeze(Context& c) {
  const std::optional<Shape> given = c.sizes_from(1, "axes");
  INGOT_REQUIRE(given, "the axes are missing");
  Shape shape = c.input(0).shape();
  require_plausible_rank(shape.size() + given->size());
  std::vector<int> axes = normalized_axes(*given, static_cast<int>(shape.size() + given->size()));
  std::ranges::sort(axes);
  for (const int axis : axes) shape.insert(shape.begin() + axis, 1);
  return c.b.reshape(c.input(0), std::move(shape));
}

Value transpose(Context& c) {
  const Value x = c.input(0);
  std::vector<int> permutation = axis_range(0, x.rank());
  std::ranges::reverse(permutation);
  if (c.has("perm")) permutation = normalized_axes(to_shape(c.integers("perm")), x.rank());
  return c.b.transpose(x, std::move(permutation));
}

Value expand(Context& c) {
  const Shape given = c.sizes_of(c.input(1));
  require_plausible_rank(given.size());
  return c.b.broadcast(c.input(0), broadcast_shapes(c.input(0).shape(), given));
}

Value tile(Context& c) {
  Value x = c.input(0);
  const Shape repeats = c.sizes_of(c.input(1));
  INGOT_REQUIRE(std::ssize(repeats) == x.rank(), "{} needs {} repeats, not {}", x.type(), x.rank(), repeats);
  Shape spread;
  Shape repeated;
  Shape result;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (repeats[axis] != 1) {
      spread.push_back(1);
      repeated.push_back(repeats[axis]);
    }
    spread.push_back(x.dim(axis));
    repeated.push_back(x.dim(axis));
    result.push_back(x.dim(axis) * repeats[axis]);
  }
  return c.b.reshape(c.b.broadcast(c.b.reshape(x, spread), repeated), result);
}

bool has_depth_first(Context& c) { return c.choice("mode", {"DCR", "CRD"}) == "DCR"; }

Value depth_to_space(Context& c) {
  Builder& b = c.b;
  const Value x = c.input(0, 4);
  const Dim block = c.positive("blocksize");
  const Dim channels = divided(x.dim(1), block * block, "the number of channels");
  const Value moved =
      has_depth_first(c)
          ? b.transpose(replace_axes(b, x, 1, 2, {block, block, channels}), {0, 3, 4, 1, 5, 2})
          : b.transpose(replace_axes(b, x, 1, 2, {channels, block, block}), {0, 1, 4, 2, 5, 3});
  return b.reshape(moved, {x.dim(0), channels, x.dim(2) * block, x.dim(3) * block});
}

Value space_to_depth(Context& c) {
  Builder& b = c.b;
  const Value x = c.input(0, 4);
  const Dim block = c.positive("blocksize");
  const Value blocks = replace_axes(
      b, x, 2, 4,
      {divided(x.dim(2), block, "the height"), block, divided(x.dim(3), block, "the width"), block});
  const Value moved =
      has_depth_first(c) ? b.transpose(blocks, {0, 3, 5, 1, 2, 4}) : b.transpose(blocks, {0, 1, 3, 5, 2, 4});
  return merge_axes(b, moved, 1, 4);
}

}  // namespace

void add_shapes(OperatorTable& table) {
  // `compile` makes the first input state, which the result replaces.
  table.add("ingot.Assign", [](Context& c) { return c.input(1); });
  table.add(
      "Identity", +[](Context& c) {
        INGOT_REQUIRE(c.input_count() == 1, "it takes one input, not {}", c.input_count());
        c.set_output(0, c.operand(0));
      });
  table.add("Shape", shape);
  table.add("Size", +[](Context& c) { return c.b.size(c.input(0).type().elements()); });
  table.add("Reshape", reshape);
  table.add("Flatten", flatten_to_matrix);
  table.add("Squeeze", squeeze);
  table.add("Unsqueeze", unsqueeze);
  table.add("Transpose", transpose);
  table.add("Expand", expand);
  table.add("Tile", tile);
  table.add("DepthToSpace", depth_to_space);
  table.add("SpaceToDepth", space_to_depth);
}

}  // namespace ingot::lowering
