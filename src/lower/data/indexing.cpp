// Every gather and scatter becomes one along a single axis: the indexed axes are merged, and each coordinate
// is bounds-checked and then linearised. That arithmetic is elementwise, and is fused like any other.
#include "lower/idioms.h"
#include "ref/fold.h"

namespace ingot::lowering {
namespace {

Value index_input(Context& c, int number) {
  const Value indices = c.input(number);
  INGOT_REQUIRE(is_integer(indices.dtype()), "indices must be integers, not {}", indices.type());
  return indices;
}

/// Known indices that are evenly spaced, and in range, select a view.
std::optional<Value> gather_as_view(Builder& b, Value x, Value indices, int axis) {
  std::optional<Shape> known = ref::known_sizes(indices);
  if (!known || known->empty()) return std::nullopt;
  for (Dim& index : *known) {
    if (index.sample() < -x.dim(axis).sample() || index.sample() >= x.dim(axis).sample()) return std::nullopt;
    if (decide_less(index, 0)) index += x.dim(axis);
  }
  const Dim step = known->size() > 1 ? (*known)[1] - (*known)[0] : 1;
  if (!step.is_constant() || step == 0) return std::nullopt;
  for (std::size_t i = 1; i < known->size(); ++i) {
    if ((*known)[i] - (*known)[i - 1] != step) return std::nullopt;
  }
  return replace_axes(b, b.slice(x, axis, known->front(), std::ssize(*known), step.sample()), axis, axis + 1,
                      indices.shape());
}

Value gather(Context& c) {
  const Value x = c.input(0);
  const Value indices = index_input(c, 1);
  const int axis = c.axis("axis", 0, x.rank());
  if (const std::optional<Value> view = gather_as_view(c.b, x, indices, axis)) return *view;
  return c.b.gather(x, c.b.checked_index(indices, x.dim(axis)), axis);
}

Value gather_elements(Context& c) {
  const Value x = c.input(0);
  const int axis = c.axis("axis", 0, x.rank());
  return take_along(c.b, x, c.b.checked_index(index_input(c, 1), x.dim(axis)), axis);
}

/// The rows that tuples of indices name, once the axes of the data that they index are merged.
struct Rows {
  Value numbers;
  int indexed_axes = 0;
};

Rows rows_of_tuples(Builder& b, Value x, Value tuples, std::int64_t batch_axes) {
  require_rank_from(tuples, 1);
  const int last = tuples.rank() - 1;
  const std::int64_t length = tuples.dim(last).fix();
  INGOT_REQUIRE(batch_axes >= 0 && batch_axes <= last && batch_axes + length <= x.rank(),
                "the indices {} with {} batch axes do not suit the data {}", tuples.type(), batch_axes,
                x.type());
  std::vector<Value> coordinates;
  for (int axis = 0; axis < batch_axes; ++axis) {
    INGOT_REQUIRE(decide_equal(x.dim(axis), tuples.dim(axis)),
                  "the data {} and indices {} differ on batch axis {}", x.type(), tuples.type(), axis);
    coordinates.push_back(positions(b, x.dim(axis), axis, last));
  }
  for (int i = 0; i < length; ++i) {
    coordinates.push_back(b.checked_index(pick(b, tuples, last, i), x.dim(static_cast<int>(batch_axes) + i)));
  }
  const Value numbers = coordinates.empty() ? b.size(0) : linear_index(b, coordinates, x.shape());
  return {b.broadcast(numbers, subshape(tuples.shape(), 0, last)), static_cast<int>(coordinates.size())};
}

Value gather_nd(Context& c) {
  const Value x = c.input(0);
  const Rows rows = rows_of_tuples(c.b, x, index_input(c, 1), c.integer("batch_dims", 0));
  return c.b.gather(merge_axes(c.b, x, 0, rows.indexed_axes), rows.numbers, 0);
}

Value scatter_mean(Builder& b, Value data, Value rows, Value updates) {
  const DType type = is_float(data.dtype())       ? wide_type(data.dtype())
                     : data.dtype() == DType::u64 ? DType::u64
                                                  : DType::i64;
  const op::Scatter add{Combine::sum};
  const Value sums = b.emit(add, {b.cast(data, type), rows, b.cast(updates, type)});
  const Value counts = b.cast(
      b.emit(add, {b.full(DType::i64, {data.dim(0), 1}, 1), rows, b.full(DType::i64, {rows.dim(0), 1}, 1)}),
      type);
  Value means = b.div(sums, counts);
  if (type == DType::i64) means = b.sub(means, b.cast(b.less(b.map(Fn::rem, sums, counts), 0), type));
  return b.cast(means, data.dtype());
}

/// Applies the node's reduction to rows of x, whose first `indexed_axes` are merged.
Value scatter_rows(Context& c, Value x, const Rows& rows, Value updates) {
  Builder& b = c.b;
  const Shape row = subshape(x.shape(), rows.indexed_axes, x.rank());
  require_shape(updates, joined(rows.numbers.shape(), row), "the updates");
  const Value data = b.reshape(x, {product(subshape(x.shape(), 0, rows.indexed_axes)), product(row)});
  const Value numbers = flattened(b, rows.numbers);
  updates = b.reshape(updates, {numbers.dim(0), product(row)});

  const std::string reduction = c.choice("reduction", {"none", "add", "mul", "max", "min", "mean"});
  if (reduction == "mean") return b.reshape(scatter_mean(b, data, numbers, updates), x.shape());
  const bool is_logical = x.dtype() == DType::boolean;
  op::Scatter scatter;
  if (reduction == "add") scatter.combine = is_logical ? Combine::max : Combine::sum;
  if (reduction == "mul") scatter.combine = is_logical ? Combine::min : Combine::product;
  if (reduction == "max") scatter.combine = Combine::max;
  if (reduction == "min") scatter.combine = Combine::min;
  return b.reshape(b.emit(scatter, {data, numbers, updates}), x.shape());
}

Value scatter_elements(Context& c) {
  const Value x = c.input(0);
  const int axis = c.axis("axis", 0, x.rank());
  const Value indices = c.b.checked_index(index_input(c, 1), x.dim(axis));
  return scatter_rows(c, x, {linear_index_along(c.b, indices, axis, x.shape()), x.rank()}, c.input(2));
}

Value scatter_nd(Context& c) {
  return scatter_rows(c, c.input(0), rows_of_tuples(c.b, c.input(0), index_input(c, 1), 0), c.input(2));
}

Value tensor_scatter(Context& c) {
  Builder& b = c.b;
  const Value cache = c.input(0);
  const Value update = c.input(1, cache.rank());
  const int axis = c.axis("axis", -2, cache.rank());
  INGOT_REQUIRE(axis > 0, "the sequence axis cannot be the batch axis");
  Value places = positions(b, update.dim(axis), axis, axis + 1);
  if (c.has_input(2)) {
    require_shape(c.input(2), {cache.dim(0)}, "the write indices");
    places = b.add(places, placed(b, b.cast(index_input(c, 2), DType::i64), 0, axis + 1));
  }
  if (c.choice("mode", {"linear", "circular"}) == "circular")
    places = floored_remainder(b, places, b.size(cache.dim(axis)));
  places = b.broadcast(checked_position(b, places, cache.dim(axis)),
                       joined(subshape(cache.shape(), 0, axis), {update.dim(axis)}));
  return scatter_rows(c, cache,
                      {linear_index_along(b, places, axis, subshape(cache.shape(), 0, axis + 1)), axis + 1},
                      update);
}

Value reverse_sequence(Context& c) {
  Builder& b = c.b;
  const Value x = c.input(0);
  require_rank_from(x, 2);
  const int time = c.axis("time_axis", 0, 2);
  const int batch = c.axis("batch_axis", 1, 2);
  INGOT_REQUIRE(time != batch, "the time and batch axes are both {}", time);
  require_shape(c.input(1), {x.dim(batch)}, "the sequence lengths");
  const Value lengths = placed(b, checked_position(b, index_input(c, 1), x.dim(time) + 1), batch, 2);
  const Value step = positions(b, x.dim(time), time, 2);
  const Value source = b.select(b.less(step, lengths), b.sub(b.sub(lengths, 1), step), step);
  return b.gather(merge_axes(b, x, 0, 2), linear_index_along(b, source, time, subshape(x.shape(), 0, 2)), 0);
}

/// (table, indices, offsets?, weights?): PyTorch's `embedding_bag`. Without offsets, the indices have a row
/// for each bag.
Value embedding_bag(Context& c) {
  using Bag = op::EmbeddingBag;
  const std::string mode = c.choice("mode", {"sum", "mean", "max"});
  Bag bag = {.mode = mode == "sum"    ? Bag::Mode::sum
                     : mode == "mean" ? Bag::Mode::mean
                                      : Bag::Mode::max,
             .has_weights = c.has_input(3),
             .padding = c.integer("padding_idx", -1)};
  std::vector<Value> operands = {c.input(0, 2), c.input(1)};
  INGOT_REQUIRE(operands[0].dim(0) != 0 || is_empty(operands[1]), "the table has no rows");
  if (c.has_input(2)) {
    bag.offsets = c.flag("include_last_offset") ? Bag::Offsets::bounds : Bag::Offsets::starts;
    operands.push_back(c.input(2));
  }
  if (bag.has_weights) operands.push_back(c.input(3));
  return c.b.emit(bag, std::move(operands));
}

}  // namespace

void add_indexing(OperatorTable& table) {
  table.add("Gather", gather);
  table.add("GatherElements", gather_elements);
  table.add("GatherND", gather_nd);
  table.add("Scatter", scatter_elements);
  table.add("ScatterElements", scatter_elements);
  table.add("ScatterND", scatter_nd);
  table.add("TensorScatter", tensor_scatter);
  table.add("ReverseSequence", reverse_sequence);
  table.add("ingot.EmbeddingBag", embedding_bag);
}

}  // namespace ingot::lowering
