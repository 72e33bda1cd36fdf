#include "runtime/guarded_turns.h"

#include <algorithm>

#include "base/check.h"
#include "ir/builder.h"

namespace ingot::runtime {
namespace {

// A visit to the host costs about as much as ten small kernels, so this many turns hide it.
constexpr int most_guarded_turns = 64;
// A counted loop never waits, so it only saves launches, and what does not fill a block runs turn by turn.
constexpr int most_counted_turns = 16;
constexpr int fewest_turns = 4;
constexpr int most_nodes = 4096;
// What the idle turns of one block may move, which a device does in about a tenth of a millisecond.
constexpr std::int64_t most_idle_bytes = 512 << 20;

std::int64_t sample_bytes(const TensorType& type) {
  return type.elements().sample() * static_cast<std::int64_t>(size_of(type.dtype));
}

/// An estimate of a turn's memory traffic, in which a product's arithmetic counts as bytes too.
std::int64_t bytes_per_turn(const Graph& body) {
  constexpr std::int64_t products_per_byte = 8;
  std::int64_t bytes = 1;
  for (const auto& node : body.nodes()) {
    if (is_view(node->op)) continue;
    bytes += sample_bytes(node->types[0]);
    if (node->as<op::MatMul>() || node->as<op::MatMul4Bit>() || node->as<op::Conv>() ||
        node->as<op::Attention>()) {
      const Value other = node->inputs[1];
      const std::int64_t depth = node->as<op::Conv>()
                                     ? other.type().elements().sample() / other.dim(0).sample()
                                 : node->as<op::Attention>() ? 2 * other.dim(2).sample()
                                                             : node->inputs[0].dim(-1).sample();
      bytes += node->types[0].elements().sample() * depth / products_per_byte;
    }
  }
  return bytes;
}

int turns_per_block(const Node& loop, bool is_counted) {
  const Graph& body = *loop.as<op::Loop>()->body;
  // Random numbers change with each run of a stage, and so would repeat within one.
  const auto is_plain = [](const auto& node) {
    return subgraphs(node->op).empty() && !node->template as<op::Random>();
  };
  if (!std::ranges::all_of(body.nodes(), is_plain)) return 0;
  std::int64_t turns = std::min<std::int64_t>(is_counted ? most_counted_turns : most_guarded_turns,
                                              most_nodes / std::ssize(body.nodes()));
  if (!is_counted) turns = std::min(turns, most_idle_bytes / bytes_per_turn(body));
  const std::optional<double> trips = uniform_value(loop.inputs[0]);
  return trips && *trips < static_cast<double>(turns) ? 0 : static_cast<int>(turns);
}

/// The operand that can make the node fault.
std::optional<int> risky_operand(const Node& node) {
  if (node.as<op::CheckIndex>()) return 0;
  const auto* elementwise = node.as<op::Elementwise>();
  const bool divides = elementwise != nullptr && (elementwise->fn == Fn::div || elementwise->fn == Fn::rem);
  return divides && is_integer(node.types[0].dtype) ? std::optional(1) : std::nullopt;
}

/// Adds one turn, and returns the body's outputs. `alive` is null if the turn is sure to be taken.
std::vector<Value> add_turn(Builder& b, const Graph& body, const std::vector<Value>& arguments, Value alive) {
  std::vector<std::vector<Value>> results;
  const auto copies_of = [&](std::vector<Value> values) {
    for (Value& value : values) value = results[value.node->id][value.index];
    return values;
  };
  for (const auto& node : body.nodes()) {
    if (const auto* input = node->as<op::Input>()) {
      results.push_back({arguments[input->index]});
      continue;
    }
    b.set_origin(node->origin);
    std::vector<Value> operands = copies_of(node->inputs);
    if (const std::optional<int> risky = risky_operand(*node); risky && alive) {
      const double harmless = node->as<op::CheckIndex>() ? 0 : 1;
      Value& operand = operands[*risky];
      operand = b.select(alive, operand, b.scalar(operand.dtype(), harmless));
    }
    results.push_back(b.emit_all(node->op, std::move(operands)));
  }
  return copies_of(body.outputs());
}

Value as_row(Builder& b, Value value) {
  Shape shape = value.shape();
  shape.insert(shape.begin(), 1);
  return b.reshape(value, std::move(shape));
}

}  // namespace

std::optional<GuardedTurns> guarded_turns(const Node& loop, bool count_is_read) {
  const Graph& body = *loop.as<op::Loop>()->body;
  const int state_count = loop.as<op::Loop>()->state_count;
  const bool is_counted = uniform_value(body.outputs()[0]) == 1.0;
  const GuardedTurns block = {std::make_shared<Graph>(body.symbols()), turns_per_block(loop, is_counted),
                              count_is_read && !is_counted};
  if (block.turns < fewest_turns) return std::nullopt;

  Builder b(*block.graph);
  std::vector<Value> arguments;
  for (const Value& input : body.inputs())
    arguments.push_back(block.graph->add_input(input.type(), *input.node->origin));
  const Value first_turn = arguments[0];
  std::vector<std::vector<Value>> rows(body.outputs().size() - 1 - state_count);
  Value alive;
  Value taken = b.size(1);
  for (int turn = 0; turn < block.turns; ++turn) {
    b.set_origin(loop.origin);
    if (turn > 0) arguments[0] = b.add(first_turn, static_cast<double>(turn));
    const std::vector<Value> results = add_turn(b, body, arguments, alive);
    b.set_origin(loop.origin);
    const auto unless_idle = [&](Value value, Value idle) {
      return alive && value != idle ? b.select(alive, value, idle) : value;
    };
    for (int i = 1; i <= state_count; ++i) arguments[i] = unless_idle(results[i], arguments[i]);
    for (std::size_t i = 0; i < rows.size(); ++i) {
      const Value row = results[1 + state_count + i];
      rows[i].push_back(as_row(b, unless_idle(row, b.scalar(row.dtype(), 0))));
    }
    if (alive) taken = b.add(taken, b.cast(alive, DType::i64));
    if (!is_counted) alive = alive ? b.map(Fn::bit_and, alive, results[0]) : results[0];
  }

  std::vector<Value> outputs = {is_counted ? b.scalar(DType::boolean, 1) : alive};
  outputs.insert(outputs.end(), arguments.begin() + 1, arguments.begin() + 1 + state_count);
  for (const std::vector<Value>& parts : rows) outputs.push_back(b.concat(parts, 0));
  if (block.counts_turns) outputs.push_back(taken);
  block.graph->set_outputs(std::move(outputs));
  block.graph->tidy();
  return block;
}

}  // namespace ingot::runtime
