// Selection by sorting and stream compaction. Compact fills a buffer of the worst-case size, and its count
// becomes a symbol that slices it, so one plan serves many counts. Unique is a stable sort by each column
// from the last, followed by a compaction of the starts of equal runs.
#include "lower/idioms.h"

namespace ingot::lowering {
namespace {

void top_k(Context& c) {
  Builder& b = c.b;
  const Value x = c.input(0);
  const int axis = c.axis("axis", -1, x.rank());
  const Dim k = c.opset < 10 ? c.integer("k") : c.size_of(c.input(1));
  const std::vector<Value> best =
      b.emit_all(op::Sort{c.flag("largest", true), k}, {b.move_axis(x, axis, -1)});
  c.set_output(0, b.move_axis(best[0], -1, axis));
  c.set_output(1, b.move_axis(best[1], -1, axis));
}

/// The row-major positions at which a mask is true, and no more.
Value true_positions(Context& c, Value mask) {
  const std::vector<Value> found = c.b.emit_all(op::Compact{}, {flattened(c.b, mask)});
  return c.b.slice(found[0], 0, 0, c.count_of(found[1], found[0].dim(0)));
}

std::vector<Value> coordinates_of(Builder& b, Value position, const Shape& shape) {
  std::vector<Value> coordinates(shape.size(), position);
  for (auto axis = std::ssize(shape) - 1; axis > 0; --axis) {
    coordinates[axis] = b.map(Fn::rem, position, b.size(shape[axis]));
    coordinates[0] = position = b.div(position, b.size(shape[axis]));
  }
  return coordinates;
}

Value non_zero(Context& c) {
  const Value x = c.input(0);
  const Value found = true_positions(c, c.b.cast(x, DType::boolean));
  if (x.rank() == 0) return c.b.full(DType::i64, {0, found.dim(0)}, 0);
  return stacked(c.b, coordinates_of(c.b, found, x.shape()), 0);
}

Value compress(Context& c) {
  const Value x = c.has("axis") ? c.input(0) : flattened(c.b, c.input(0));
  const int axis = c.axis("axis", 0, x.rank());
  const Value condition = c.input(1, 1);
  return c.b.gather(
      x, true_positions(c, c.b.slice(condition, 0, 0, decide_min(condition.dim(0), x.dim(axis)))), axis);
}

Value ascending_order(Builder& b, Value keys) { return b.emit_all(op::Sort{false, keys.dim(0)}, {keys})[1]; }

/// The vector that has `values[i]` at position `places[i]`, for a permutation.
Value permuted(Builder& b, Value places, Value values) {
  const Value column = insert_axis(b, values, 1);
  return flattened(b, b.emit(op::Scatter{}, {b.full(values.dtype(), column.shape(), 0), places, column}));
}

/// The stable order of a matrix's rows, compared from their first column on.
Value lexicographic_order(Builder& b, Value rows) {
  Value order = positions(b, rows.dim(0));
  for (std::int64_t column = rows.dim(1).fix() - 1; column >= 0; --column) {
    order = b.gather(order, ascending_order(b, b.gather(pick(b, rows, 1, column), order, 0)), 0);
  }
  return order;
}

void unique(Context& c) {
  Builder& b = c.b;
  const Value x = c.has("axis") ? c.input(0) : flattened(b, c.input(0));
  const int axis = c.axis("axis", 0, x.rank());
  const Value rows = merge_axes(b, b.move_axis(x, axis, 0), 1, x.rank());
  const Value order = lexicographic_order(b, rows);
  const Value sorted = b.gather(rows, order, 0);
  const Value previous = padded(b, sorted, 0, 1, -1);
  Value same = b.equal(sorted, previous);
  if (is_float(x.dtype()))
    same = either(b, same, both(b, b.map(Fn::is_nan, sorted), b.map(Fn::is_nan, previous)));
  const Value starts_group = either(b, b.equal(positions(b, rows.dim(0)), 0),
                                    negated(b, flattened(b, b.reduce(Combine::min, same, {1}))));

  const Value starts = true_positions(c, starts_group);
  const Dim& groups = starts.dim(0);
  Value firsts = b.gather(order, starts, 0);
  Value inverse = permuted(b, order, b.sub(running(b, Combine::sum, b.cast(starts_group, DType::i64), 0), 1));
  Value counts = b.sub(b.slice(b.concat({starts, b.sizes({rows.dim(0)}, {1})}, 0), 0, 1, groups), starts);
  if (!c.flag("sorted", true)) {
    const Value by_appearance = ascending_order(b, firsts);
    firsts = b.gather(firsts, by_appearance, 0);
    counts = b.gather(counts, by_appearance, 0);
    inverse = b.gather(permuted(b, by_appearance, positions(b, groups)), inverse, 0);
  }
  c.set_output(0, b.gather(x, firsts, axis));
  c.set_output(1, firsts);
  c.set_output(2, inverse);
  c.set_output(3, counts);
}

Value non_max_suppression(Context& c) {
  Builder& b = c.b;
  Value boxes = b.cast(c.input(0, 3), DType::f32);
  const Value scores = b.cast(c.input(1, 3), DType::f32);
  require_shape(boxes, {scores.dim(0), scores.dim(2), 4}, "the boxes");
  if (c.flag("center_point_box")) {
    const Value center = b.slice(boxes, 2, 0, 2);
    const Value reach = b.mul(b.slice(boxes, 2, 2, 2), 0.5);
    boxes = b.concat({b.sub(center, reach), b.add(center, reach)}, 2);
  }
  const auto setting = [&](int number, DType type, double fallback) {
    return c.has_input(number) ? b.cast(c.scalar_input(number), type) : b.scalar(type, fallback);
  };
  const Value is_eligible =
      b.map(c.has_input(4) ? Fn::less : Fn::less_equal, setting(4, DType::f32, -infinity), scores);
  const Value order =
      b.emit_all(op::Sort{true, scores.dim(2)}, {masked(b, is_eligible, scores, -infinity)})[1];
  const Value counts = drop_axes(b, b.reduce(Combine::sum, b.cast(is_eligible, DType::i64), {2}), {2});
  const Value kept =
      b.emit(op::Nms{}, {boxes, order, counts, setting(2, DType::i64, 0), setting(3, DType::f32, 0)});

  const Value picks = true_positions(c, kept);
  std::vector<Value> columns = coordinates_of(b, picks, scores.shape());
  columns[2] = b.gather(flattened(b, order), picks, 0);
  return stacked(b, std::move(columns), 1);
}

}  // namespace

void add_selection(OperatorTable& table) {
  table.add("TopK", top_k);
  table.add("NonZero", non_zero);
  table.add("Compress", compress);
  table.add("Unique", unique);
  table.add("NonMaxSuppression", non_max_suppression);
}

}  // namespace ingot::lowering
