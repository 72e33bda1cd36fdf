// Unrolls a loop with predication, so that a device runs a block of iterations for each look that the host
// takes at the condition.

#include "compiler/guarded_iterations.h"

#include <algorithm>

#include "compiler/inlining.h"
#include "compiler/stacked_iterations.h"

namespace ingot::compiler {
namespace {

// A visit to the host costs about as much as ten small kernels, so this many iterations hide it.
constexpr int most_guarded_iterations = 64;
// A counted loop never waits, so it only saves launches, and what does not fill a block runs iteration by
// iteration.
constexpr int most_counted_iterations = 16;
constexpr int fewest_iterations = 4;
constexpr int most_nodes = 4096;
// What the idle iterations of one block may move, which a device does in about a tenth of a millisecond.
constexpr std::int64_t most_idle_bytes = 512 << 20;

int iterations_per_block(const Node& loop, bool is_counted) {
  const Graph& body = *loop.as<op::Loop>()->body;
  if (!is_plain(body)) return 0;
  std::int64_t iterations = std::min<std::int64_t>(
      is_counted ? most_counted_iterations : most_guarded_iterations, most_nodes / std::ssize(body.nodes()));
  if (!is_counted) iterations = std::min(iterations, most_idle_bytes / estimated_bytes(body));
  const std::optional<double> trips = uniform_value(loop.inputs[0]);
  if (!trips || *trips >= static_cast<double>(iterations)) return static_cast<int>(iterations);
  return is_counted ? 0 : static_cast<int>(std::max(*trips, 0.0));
}

Value as_row(Builder& b, Value value) {
  Shape shape = value.shape();
  shape.insert(shape.begin(), 1);
  return b.reshape(value, std::move(shape));
}

/// Iterations that each see whether the one before said stop. Gives (go, state..., scanned..., iterations
/// taken).
std::vector<Value> chained_iterations(Builder& b, const Node& loop, std::vector<Value> arguments,
                                      int iterations, bool is_counted) {
  const Graph& body = *loop.as<op::Loop>()->body;
  const int state_count = loop.as<op::Loop>()->state_count;
  const Value first_iteration = arguments[0];
  std::vector<std::vector<Value>> rows(body.outputs().size() - 1 - state_count);
  Value alive;
  Value taken = b.size(1);
  for (int iteration = 0; iteration < iterations; ++iteration) {
    b.set_origin(loop.origin);
    if (iteration > 0) arguments[0] = b.add(first_iteration, static_cast<double>(iteration));
    const std::vector<Value> results = InlinedGraph(b, body, arguments, alive).copies_of(body.outputs());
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
  outputs.push_back(taken);
  return outputs;
}

}  // namespace

std::optional<GuardedIterations> guarded_iterations(const Node& loop, bool count_is_read) {
  const Graph& body = *loop.as<op::Loop>()->body;
  const bool is_counted = uniform_value(body.outputs()[0]) == 1.0;
  const GuardedIterations block = {std::make_shared<Graph>(body.symbols()),
                                   iterations_per_block(loop, is_counted), count_is_read && !is_counted};
  if (block.iterations < fewest_iterations) return std::nullopt;

  Builder b(*block.graph);
  std::vector<Value> arguments;
  for (const Value& input : body.inputs())
    arguments.push_back(block.graph->add_input(input.type(), *input.node->origin));
  std::optional<std::vector<Value>> outputs;
  if (!is_counted) outputs = stacked_iterations(b, loop, arguments, block.iterations);
  if (!outputs) outputs = chained_iterations(b, loop, arguments, block.iterations, is_counted);
  if (!block.counts_iterations) outputs->pop_back();
  block.graph->set_outputs(std::move(*outputs));
  block.graph->tidy();
  return block;
}

}  // namespace ingot::compiler
