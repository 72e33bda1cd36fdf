// Ingot's own operator for generation: writes a flat batch's keys and values into a paged KV cache, and
// attends over it. docs/reference/operators.md defines it.
#include <bit>
#include <cmath>

#include "lower/idioms.h"

namespace ingot::lowering {
namespace {

Value indices_input(Context& c, int number, int rank, const Dim& limit) {
  const Value indices = c.input(number, rank);
  INGOT_REQUIRE(is_integer(indices.dtype()), "input {} must be integers, not {}", number, indices.type());
  return checked_position(c.b, indices, limit);
}

/// [tokens, 1]. Padding shares a slot, and so do indices that are out of range. All layers share this work,
/// where a Scatter would search again in each.
Value is_last_in_slot(Builder& b, Value slots) {
  const Dim& tokens = slots.dim(0);
  const Value sharers = masked(b, b.equal(insert_axis(b, slots, 1), slots), b.iota({tokens, tokens}, 1));
  return b.equal(b.reduce(Combine::max, sharers, {1}), positions(b, tokens, 0, 2));
}

void paged_attention(Context& c) {
  Builder& b = c.b;
  const Value q = c.input(0, 3);
  const Dim& tokens = q.dim(0);
  const Shape pages = subshape(c.input(3, 4).shape(), 0, 3);
  const std::int64_t page_size = pages[2].fix();
  INGOT_REQUIRE(
      page_size > 0 && page_size <= 1 << 30 && std::has_single_bit(static_cast<std::uint64_t>(page_size)),
      "a page holds {} tokens, which is not a power of two up to 2^30", page_size);
  const Value table = indices_input(c, 5, 2, pages[0]);
  const Value sequences = indices_input(c, 6, 1, table.dim(0));
  const Value places = indices_input(c, 7, 1, table.dim(1) * page_size);
  require_shape(sequences, {tokens}, "the sequences");
  require_shape(places, {tokens}, "the positions");

  const Value page = b.gather(
      flattened(b, table), linear_index(b, {sequences, b.div(places, b.size(page_size))}, table.shape()), 0);
  const Value slot = b.map(Fn::rem, places, b.size(page_size));
  Value rows = linear_index(
      b, {insert_axis(b, page, 1), positions(b, pages[1], 1, 2), insert_axis(b, slot, 1)}, pages);
  rows = flattened(
      b, masked(b, is_last_in_slot(b, linear_index(b, {page, slot}, {pages[0], pages[2]})), rows, -1));
  std::vector<Value> operands = {q};
  for (int part = 1; part <= 2; ++part) {
    const Value cache = c.input(2 + part, 4);
    require_shape(cache, joined(pages, {cache.dim(3)}), "the pages of values");
    require_shape(c.input(part), {tokens, pages[1], cache.dim(3)}, part == 1 ? "the keys" : "the values");
    operands.push_back(b.reshape(b.emit(op::Scatter{.distinct = true}, {merge_axes(b, cache, 0, 3), rows,
                                                                        merge_axes(b, c.input(part), 0, 2)}),
                                 cache.shape()));
    c.set_output(part, operands.back());
  }
  operands.insert(operands.end(), {sequences, places, table});
  if (c.has_input(8)) operands.push_back(b.cast(c.input(8, 1), DType::f32));

  const op::PagedAttention attention = {
      .scale = c.has("scale") ? c.real("scale") : 1 / std::sqrt(static_cast<double>(q.dim(2).fix())),
      .sliding_window = c.integer("window", 0),
      .softcap = c.real("softcap", 0),
      .has_table = true,
      .has_sinks = c.has_input(8)};
  INGOT_REQUIRE(attention.sliding_window >= 0, "the window is {}, but cannot be negative",
                attention.sliding_window);
  c.set_output(0, b.emit(attention, std::move(operands)));
}

}  // namespace

void add_paged_attention(OperatorTable& table) { table.add("ingot.PagedAttention", paged_attention); }

}  // namespace ingot::lowering
