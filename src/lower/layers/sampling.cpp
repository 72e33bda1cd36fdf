// Interpolation at coordinates that come from data: a weighted sum over the corners of each sample, each a
// gather of a whole pixel's channels. Indices are clamped and the terms outside are masked, so no gather can
// fault. DeformConv is an im2col of such samples, followed by a GEMM.
#include "lower/idioms.h"
#include "lower/layers/resize.h"
#include "lower/layers/window.h"

namespace ingot::lowering {
namespace {

/// One of the positions along an axis that a sample blends.
struct Tap {
  /// May lie outside the axis, where the image counts as zero.
  Value index;
  Value weight;
};

using AxisTaps = std::vector<Tap>;

AxisTaps linear_taps(Builder& b, Value coordinate) {
  const Value low = b.map(Fn::floor, coordinate);
  const Value fraction = b.sub(coordinate, low);
  const Value index = b.cast(low, DType::i64);
  return {{index, b.sub(1, fraction)}, {b.add(index, 1), fraction}};
}

AxisTaps cubic_taps(Builder& b, Value coordinate) {
  const Value low = b.map(Fn::floor, coordinate);
  AxisTaps taps;
  for (const int offset : {-1, 0, 1, 2}) {
    const Value distance = b.map(Fn::abs, b.sub(b.sub(coordinate, low), offset));
    taps.push_back({b.add(b.cast(low, DType::i64), offset), cubic_weight(b, distance, -0.75)});
  }
  return taps;
}

/// Samples x [images, channels, spatial...] in the images that `image` numbers. That, and each axis's taps,
/// broadcast to one shape, and the result is that shape with the channels last. `join` combines the weighted
/// taps.
Value sample(Builder& b, Value x, Value image, const std::vector<AxisTaps>& axes, Fn join = Fn::add) {
  const Value channels_last = b.move_axis(x, 1, -1);
  const Value pixels = merge_axes(b, channels_last, 0, x.rank() - 1);
  std::size_t corners = 1;
  for (const AxisTaps& taps : axes) corners *= taps.size();
  Value result;
  for (std::size_t corner = 0; corner < corners; ++corner) {
    std::vector<Value> coordinates = {image};
    Value weight;
    Value is_inside;
    for (std::size_t axis = 0, rest = corner; axis < axes.size(); rest /= axes[axis++].size()) {
      const Tap& tap = axes[axis][rest % axes[axis].size()];
      coordinates.push_back(clamped(b, tap.index, 0, b.size(x.dim(static_cast<int>(axis) + 2) - 1)));
      const Value is_unmoved = b.equal(coordinates.back(), tap.index);
      is_inside = is_inside ? both(b, is_inside, is_unmoved) : is_unmoved;
      if (tap.weight) weight = weight ? b.mul(weight, tap.weight) : tap.weight;
    }
    Value term = b.gather(pixels, linear_index(b, coordinates, channels_last.shape()), 0);
    if (weight) term = b.mul(b.cast(term, weight.dtype()), insert_axis(b, weight, weight.rank()));
    term = masked(b, insert_axis(b, is_inside, is_inside.rank()), term);
    result = result ? b.map(join, result, term) : term;
  }
  return result;
}

/// Each axis multiplies the number of taps.
int spatial_rank_of(Value x) {
  constexpr int most = 5;
  require_rank_from(x, 3);
  if (x.rank() - 2 > most) fail<UnsupportedError>("{} has more than {} spatial axes", x.type(), most);
  return x.rank() - 2;
}

/// Mirrors an index about the outermost pixels' centres, or about their outer edges.
Value reflected(Builder& b, Value index, const Dim& size, bool about_centers) {
  const Value period = b.size(about_centers ? decide_max(2 * size - 2, 1) : 2 * size);
  const Value phase = floored_remainder(b, index, period);
  return b.min(phase, b.sub(b.sub(period, about_centers ? 0 : 1), phase));
}

Value grid_sample(Context& c) {
  Builder& b = c.b;
  const Value x = c.input(0);
  const int count = spatial_rank_of(x);
  const Value grid = widened(b, c.input(1, x.rank()));
  require_shape(grid, joined(joined({x.dim(0)}, subshape(grid.shape(), 1, count + 1)), {count}), "the grid");
  const std::string mode = c.choice("mode", {"linear", "nearest", "cubic", "bilinear", "bicubic"});
  const std::string padding = c.choice("padding_mode", {"zeros", "border", "reflection"});
  const bool aligns = c.flag("align_corners");

  std::vector<AxisTaps> axes;
  for (int axis = 0; axis < count; ++axis) {
    const Dim& size = x.dim(axis + 2);
    const Value shifted = b.add(pick(b, grid, count + 1, count - 1 - axis), 1);
    Value coordinate = b.mul(shifted, number(b, grid.dtype(), aligns ? size - 1 : size));
    coordinate = b.mul(aligns ? coordinate : b.sub(coordinate, 1), 0.5);
    // Two pixels out, every tap is on the border; any further, a huge coordinate would lose its fraction.
    if (padding == "border") coordinate = clamped(b, coordinate, -2, number(b, grid.dtype(), size + 1));
    AxisTaps& taps =
        axes.emplace_back(mode == "nearest" ? AxisTaps{{b.cast(b.map(Fn::round, coordinate), DType::i64)}}
                          : mode.ends_with("cubic") ? cubic_taps(b, coordinate)
                                                    : linear_taps(b, coordinate));
    for (Tap& tap : taps) {
      if (padding == "border") tap.index = clamped(b, tap.index, 0, b.size(size - 1));
      if (padding == "reflection") tap.index = reflected(b, tap.index, size, aligns);
    }
  }
  return b.move_axis(b.cast(sample(b, x, positions(b, x.dim(0), 0, count + 1), axes), x.dtype()), -1, 1);
}

Value affine_grid(Context& c) {
  Builder& b = c.b;
  const Shape size = c.sizes_of(c.input(1));
  INGOT_REQUIRE(size.size() == 4 || size.size() == 5, "the size must have 4 or 5 entries, unlike {}", size);
  const int count = static_cast<int>(size.size()) - 2;
  require_shape(c.input(0), {size[0], count, count + 1}, "theta");
  const Value theta = replace_axes(b, widened(b, c.input(0)), 1, 1, Shape(count, 1));
  Value grid = pick(b, theta, count + 2, count);
  for (int axis = 0; axis < count; ++axis) {
    const Dim& length = size[axis + 2];
    const Value doubled = b.sub(b.mul(positions(b, length, axis + 1, count + 2), 2), b.size(length - 1));
    const Value span = b.max(number(b, theta.dtype(), c.flag("align_corners") ? length - 1 : length), 1);
    grid = b.add(grid, b.mul(b.div(b.cast(doubled, theta.dtype()), span),
                             pick(b, theta, count + 2, count - 1 - axis)));
  }
  return b.cast(grid, c.input(0).dtype());
}

// Regions are sampled as [region, bin row, bin column, sample row, sample column, channel].
constexpr int region_rank = 5;

/// The largest of some counts, and at least 1.
Dim most_of(Context& c, Value counts) {
  return c.size_of(
      c.b.max(c.b.reduce(Combine::max, c.b.cast(counts, DType::i64), axis_range(0, counts.rank())), 1));
}

Value pooled_regions(Builder& b, Value bins, DType type) {
  return b.move_axis(b.cast(drop_axes(b, bins, {3, 4}), type), -1, 1);
}

struct RegionAxis {
  AxisTaps taps;
  /// How many samples each region takes in a bin. Those past the count only fill up the shape.
  Value count;
  Value is_counted;
};

RegionAxis aligned_axis(Context& c, int axis, Value regions, const Dim& size) {
  Builder& b = c.b;
  const bool is_centered = c.opset >= 16 && c.choice("coordinate_transformation_mode",
                                                     {"half_pixel", "output_half_pixel"}) == "half_pixel";
  const auto corner = [&](int column) {
    return placed(
        b, b.sub(b.mul(pick(b, regions, 1, column), c.real("spatial_scale", 1)), is_centered ? 0.5 : 0), 0,
        region_rank);
  };
  const auto counting = [&](const Dim& length, int along) {
    return b.cast(positions(b, length, along, region_rank), regions.dtype());
  };
  const std::int64_t bins = c.positive(axis == 0 ? "output_height" : "output_width", 1);
  const Value start = corner(1 - axis);
  const Value extent = b.sub(corner(3 - axis), start);
  const Value bin = b.div(is_centered ? extent : b.max(extent, 1), static_cast<double>(bins));

  const std::int64_t ratio = c.integer("sampling_ratio", 0);
  const Value count = ratio > 0 ? number(b, bin.dtype(), ratio) : b.map(Fn::ceil, bin);
  const Value step = counting(ratio > 0 ? ratio : most_of(c, count), 3 + axis);
  const Value coordinate =
      b.add(b.add(start, b.mul(counting(bins, 1 + axis), bin)), b.div(b.mul(b.add(step, 0.5), bin), count));
  // Within a pixel of the image a sample takes the border's value, and beyond that zero.
  const Value is_near =
      both(b, b.less_equal(-1, coordinate), b.less_equal(coordinate, number(b, bin.dtype(), size)));
  const Value inside = clamped(b, coordinate, 0, number(b, bin.dtype(), size - 1));
  return {linear_taps(b, masked(b, is_near, inside, -2)), count, b.less(step, count)};
}

Value roi_align(Context& c) {
  Builder& b = c.b;
  const Value x = c.input(0, 4);
  const Value regions = widened(b, c.input(1));
  require_shape(regions, {c.input(2, 1).dim(0), 4}, "the regions");
  const RegionAxis rows = aligned_axis(c, 0, regions, x.dim(2));
  const RegionAxis columns = aligned_axis(c, 1, regions, x.dim(3));
  const Value image = placed(b, checked_position(b, c.input(2), x.dim(0)), 0, region_rank);
  const Value is_counted = insert_axis(b, both(b, rows.is_counted, columns.is_counted), region_rank);
  const Value count =
      insert_axis(b, b.broadcast(b.mul(rows.count, columns.count), image.shape()), region_rank);
  if (c.choice("mode", {"avg", "max"}) == "avg") {
    const Value samples = masked(b, is_counted, sample(b, x, image, {rows.taps, columns.taps}));
    return pooled_regions(b, b.div(b.reduce(Combine::sum, samples, {3, 4}), b.max(count, 1)), x.dtype());
  }
  const Value samples =
      masked(b, is_counted, sample(b, x, image, {rows.taps, columns.taps}, Fn::max), -infinity);
  return pooled_regions(
      b, masked(b, b.reduce(Combine::max, is_counted, {3, 4}), b.reduce(Combine::max, samples, {3, 4})),
      x.dtype());
}

Value max_roi_pool(Context& c) {
  Builder& b = c.b;
  const Value x = c.input(0, 4);
  const Value regions = widened(b, c.input(1, 2));
  require_shape(regions, {regions.dim(0), 5}, "the regions");
  const Extents bins = window_attribute(c, "pooled_shape", 2, 1);
  const auto column = [&](int number) { return placed(b, pick(b, regions, 1, number), 0, region_rank); };
  const auto corner = [&](int number) {
    const Value exact = b.mul(column(number), c.real("spatial_scale", 1));
    return b.mul(b.map(Fn::sign, exact), b.map(Fn::floor, b.add(b.map(Fn::abs, exact), 0.5)));
  };
  std::vector<AxisTaps> axes;
  Value is_in_bin = b.scalar(DType::boolean, 1);
  for (int axis = 0; axis < 2; ++axis) {
    const Value start = corner(2 - axis);
    const Value bin =
        b.div(b.max(b.add(b.sub(corner(4 - axis), start), 1), 1), static_cast<double>(bins[axis]));
    const Value bin_number = b.cast(positions(b, bins[axis], 1 + axis, region_rank), bin.dtype());
    const auto edge = [&](Fn rounding, Value bins_before) {
      return clamped(b, b.cast(b.add(b.map(rounding, b.mul(bins_before, bin)), start), DType::i64), 0,
                     b.size(x.dim(axis + 2)));
    };
    const Value first = edge(Fn::floor, bin_number);
    const Value end = edge(Fn::ceil, b.add(bin_number, 1));
    const Value index = b.add(first, positions(b, most_of(c, b.sub(end, first)), 3 + axis, region_rank));
    axes.push_back({{index}});
    is_in_bin = both(b, is_in_bin, b.less(index, end));
  }
  is_in_bin = insert_axis(b, is_in_bin, region_rank);
  const Value samples =
      masked(b, is_in_bin, sample(b, x, checked_position(b, column(0), x.dim(0)), axes), -infinity);
  return pooled_regions(
      b, masked(b, b.reduce(Combine::max, is_in_bin, {3, 4}), b.reduce(Combine::max, samples, {3, 4})),
      x.dtype());
}

/// Samples every tap of every window, as [batch * offset groups, taps, outputs, channels of the group].
Value deformed_patches(Context& c, Value x, const Window& window, const Shape& kernel) {
  Builder& b = c.b;
  const int count = spatial_rank_of(x);
  const Dim groups = c.positive("offset_group", 1);
  const Shape outputs = window.outputs();
  const Shape patches = {x.dim(0) * groups, product(kernel), product(outputs)};
  require_shape(c.input(2), joined({x.dim(0), groups * patches[1] * count}, outputs), "the offsets");
  const Value offsets = b.reshape(widened(b, c.input(2)), {patches[0], patches[1], count, patches[2]});
  std::vector<AxisTaps> axes;
  for (int i = 0; i < count; ++i) {
    Shape shape(2 * count, 1);
    shape[i] = kernel[i];
    shape[count + i] = outputs[i];
    const Value rest = b.broadcast(b.reshape(transposed(b, tap_positions(b, window.axes[i])), shape),
                                   joined(kernel, outputs));
    axes.push_back(linear_taps(b, b.add(b.cast(b.reshape(rest, {patches[1], patches[2]}), offsets.dtype()),
                                        pick(b, offsets, 2, i))));
  }
  const Value images =
      replace_axes(b, x, 0, 2, {patches[0], divided(x.dim(1), groups, "the number of channels")});
  const Value samples = b.cast(sample(b, images, positions(b, patches[0], 0, 3), axes), x.dtype());
  if (!c.has_input(4)) return samples;
  require_shape(c.input(4), joined({x.dim(0), groups * patches[1]}, outputs), "the mask");
  return b.mul(samples, b.reshape(c.input(4), joined(patches, {1})));
}

Value deformable_convolution(Context& c) {
  Builder& b = c.b;
  const Value x = c.input(0);
  const Value w = c.input(1);
  const op::Conv conv = convolution_of(c, x, w, x.dtype());
  const Window window{conv.window};
  Shape kernel;
  for (const WindowAxis& axis : window.axes) kernel.push_back(axis.size);
  require_shape(w, joined({w.dim(0), divided(x.dim(1), conv.groups, "the number of channels")}, kernel),
                "the weights");
  const Dim k = w.dim(1) * product(kernel);
  const Value columns = b.reshape(b.move_axis(deformed_patches(c, x, window, kernel), -1, 1),
                                  {x.dim(0), conv.groups, k, product(window.outputs())});
  const Value y = b.matmul(
      b.reshape(w, {conv.groups, divided(w.dim(0), conv.groups, "the number of filters"), k}), columns);
  return with_bias(b, b.reshape(y, joined({x.dim(0), w.dim(0)}, window.outputs())), c.optional_input(3), 1);
}

}  // namespace

void add_sampling(OperatorTable& table) {
  table.add("GridSample", grid_sample);
  table.add("com.microsoft.GridSample", grid_sample);
  table.add("AffineGrid", affine_grid);
  table.add("RoiAlign", roi_align);
  table.add("MaxRoiPool", max_roi_pool);
  table.add("DeformConv", deformable_convolution);
}

}  // namespace ingot::lowering
