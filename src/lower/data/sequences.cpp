// Sequences and optionals exist only while lowering, as lists of values. A position that comes from data is
// therefore fixed by a guard.
#include "lower/data/slicing.h"
#include "lower/idioms.h"

namespace ingot::lowering {
namespace {

/// Each part of a sequence is a value of the graph.
constexpr std::int64_t most_parts = 1 << 20;

/// Input `number` as a position among `length` items, or just past them if `may_be_end`.
std::int64_t position_in(Context& c, int number, std::int64_t length, bool may_be_end) {
  const std::int64_t last = may_be_end ? length : length - 1;
  const std::int64_t position = c.has_input(number) ? c.size_of(c.input(number)).fix() : last;
  INGOT_REQUIRE(position >= -length && position <= last, "position {} is outside a sequence of {} tensors",
                position, length);
  return position < 0 ? position + length : position;
}

void set_sequence(Context& c, std::vector<Value> items) {
  for (const Value& item : items) {
    INGOT_REQUIRE(item.dtype() == items[0].dtype(), "a sequence cannot hold both {} and {}", items[0].dtype(),
                  item.dtype());
  }
  c.set_output(0, Sequence{std::move(items)});
}

void sequence_insert(Context& c) {
  std::vector<Value> items = c.sequence(0).items;
  const std::int64_t position = position_in(c, 2, std::ssize(items), /*may_be_end=*/true);
  items.insert(items.begin() + position, c.input(1));
  set_sequence(c, std::move(items));
}

void sequence_erase(Context& c) {
  std::vector<Value> items = c.sequence(0).items;
  items.erase(items.begin() + position_in(c, 1, std::ssize(items), /*may_be_end=*/false));
  set_sequence(c, std::move(items));
}

Value sequence_at(Context& c) {
  const std::vector<Value>& items = c.sequence(0).items;
  INGOT_REQUIRE(c.has_input(1), "the position is missing");
  return items[position_in(c, 1, std::ssize(items), /*may_be_end=*/false)];
}

void split_to_sequence(Context& c) {
  const Value x = c.input(0);
  const int axis = c.axis("axis", 0, x.rank());
  Shape lengths;
  if (c.has_input(1) && c.input(1).rank() > 0) {
    lengths = c.sizes_of(c.input(1));
  } else {
    const Dim length = c.has_input(1) ? c.size_of(c.input(1)) : 1;
    INGOT_REQUIRE(decide_less(0, length), "the length of a part must be positive, not {}", length.sample());
    const std::int64_t count = ceil_div(x.dim(axis), length).fix();
    INGOT_REQUIRE(count <= most_parts, "it would make {} parts, and the limit is {}", count, most_parts);
    lengths.assign(count, length);
    if (count > 0) lengths.back() = x.dim(axis) - length * (count - 1);
  }
  std::vector<Value> parts = split_into(c.b, x, axis, lengths);
  if (!c.has_input(1) && !c.flag("keepdims", true)) {
    for (Value& part : parts) part = drop_axes(c.b, part, {axis});
  }
  set_sequence(c, std::move(parts));
}

Value concat_from_sequence(Context& c) {
  const std::vector<Value>& items = c.sequence(0).items;
  INGOT_REQUIRE(!items.empty(), "the sequence is empty");
  const bool stacks = c.flag("new_axis");
  const int axis = c.axis("axis", std::nullopt, items[0].rank() + (stacks ? 1 : 0));
  return stacks ? stacked(c.b, items, axis) : c.b.concat(items, axis);
}

void optional_get_element(Context& c) {
  INGOT_REQUIRE(c.has_input(0), "the optional is empty");
  c.set_output(0, c.operand(0));
}

}  // namespace

void add_sequences(OperatorTable& table) {
  table.add("SequenceEmpty", +[](Context& c) { set_sequence(c, {}); });
  table.add("SequenceConstruct", +[](Context& c) { set_sequence(c, c.inputs()); });
  table.add("SequenceLength", +[](Context& c) { return c.b.size(std::ssize(c.sequence(0).items)); });
  table.add("SequenceInsert", sequence_insert);
  table.add("SequenceErase", sequence_erase);
  table.add("SequenceAt", sequence_at);
  table.add("SplitToSequence", split_to_sequence);
  table.add("ConcatFromSequence", concat_from_sequence);
  table.add("Optional", +[](Context& c) { c.set_output(0, c.operand(0)); });
  table.add(
      "OptionalHasElement", +[](Context& c) { return c.b.scalar(DType::boolean, c.has_input(0) ? 1 : 0); });
  table.add("OptionalGetElement", optional_get_element);
}

}  // namespace ingot::lowering
