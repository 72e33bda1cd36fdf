#include "lower/idioms.h"
#include "lower/layers/window.h"

namespace ingot::lowering {
namespace {

/// The position in the flattened x of the first element in each window that equals the window's maximum.
Value positions_of_maxima(Context& c, Value x, const Window& window, Value maxima) {
  Builder& b = c.b;
  const Shape spatial = subshape(x.shape(), 2, x.rank());
  const Dim planes = x.dim(0) * x.dim(1);
  const Dim pixels = product(spatial);
  const Taps taps = taps_of(b, window, spatial);
  const Value values = b.gather(b.reshape(x, {planes, pixels}), taps.positions, 1);
  Value hits = b.equal(values, b.reshape(maxima, {planes, 1, taps.positions.dim(1)}));
  if (is_float(x.dtype())) hits = either(b, hits, b.map(Fn::is_nan, values));
  Value pixel = b.reduce(Combine::min,
                         b.select(both(b, hits, taps.is_inside), taps.positions, b.size(pixels - 1)), {1});
  if (c.flag("storage_order")) {
    std::vector<Value> coordinates;
    for (auto size = spatial.rbegin(); size != spatial.rend(); ++size) {
      coordinates.push_back(b.map(Fn::rem, pixel, b.size(*size)));
      pixel = b.div(pixel, b.size(*size));
    }
    pixel = linear_index(b, coordinates, {spatial.rbegin(), spatial.rend()});
  }
  return b.reshape(linear_index(b, {positions(b, planes, 0, 3), pixel}, {planes, pixels}), maxima.shape());
}

void max_pool(Context& c) {
  const Value x = c.input(0);
  const Window window = pool_window(c, x);
  const Value maxima = c.b.emit(op::Pool{Combine::max, window.axes}, {x});
  c.set_output(0, maxima);
  if (c.wants(1)) c.set_output(1, positions_of_maxima(c, x, window, maxima));
}

Value channels_last_max_pool(Context& c) {
  require_rank_from(c.input(0), 3);
  const Value x = c.b.move_axis(c.input(0), -1, 1);
  return c.b.move_axis(c.b.emit(op::Pool{Combine::max, pool_window(c, x).axes}, {x}), 1, -1);
}

Value max_unpool(Context& c) {
  Builder& b = c.b;
  const Value x = c.input(0);
  require_rank_from(x, 3);
  require_shape(c.input(1), x.shape(), "the indices");
  const std::size_t count = x.rank() - 2;
  const Extents kernel = window_attribute(c, "kernel_shape", count, 1);
  const Extents strides = window_attribute(c, "strides", count, 1);
  const Extents pads = window_attribute(c, "pads", 2 * count, 0);
  Shape shape = x.shape();
  for (std::size_t i = 0; i < count; ++i)
    shape[i + 2] = (shape[i + 2] - 1) * strides[i] + kernel[i] - pads[i] - pads[i + count];
  if (c.has_input(2)) shape = c.sizes_of(c.input(2));
  const Value rows = checked_position(b, flattened(b, c.input(1)), product(shape));
  const Value zeros = b.full(x.dtype(), {product(shape), 1}, 0);
  return b.reshape(b.emit(op::Scatter{}, {zeros, rows, b.reshape(x, {rows.dim(0), 1})}), shape);
}

std::vector<int> spatial_axes(Value x) {
  require_rank_from(x, 2);
  return axis_range(2, x.rank());
}

template <bool is_global>
Value lp_pool(Context& c) {
  Builder& b = c.b;
  const Value x = c.input(0);
  const double p = c.opset < 2 ? c.real("p", 2) : static_cast<double>(c.positive("p", 2));
  const Value powers = b.map(Fn::pow, b.map(Fn::abs, widened(b, x)), p);
  const Value sums = is_global ? b.reduce(Combine::sum, powers, spatial_axes(x))
                               : b.emit(op::Pool{Combine::sum, pool_window(c, x).axes}, {powers});
  return b.cast(b.map(Fn::pow, sums, 1 / p), x.dtype());
}

}  // namespace

void add_pooling(OperatorTable& table) {
  table.add("MaxPool", max_pool);
  table.add("com.microsoft.NhwcMaxPool", channels_last_max_pool);
  table.add("MaxUnpool", max_unpool);
  table.add("AveragePool", +[](Context& c) { return average_pool(c, c.input(0)); });
  table.add("LpPool", lp_pool<false>);
  table.add("GlobalLpPool", lp_pool<true>);
  table.add("GlobalAveragePool", +[](Context& c) { return mean(c.b, c.input(0), spatial_axes(c.input(0))); });
  table.add(
      "GlobalMaxPool",
      +[](Context& c) { return c.b.reduce(Combine::max, c.input(0), spatial_axes(c.input(0))); });
}

}  // namespace ingot::lowering
