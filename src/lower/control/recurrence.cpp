#include "lower/control/recurrence.h"

#include <algorithm>

#include "lower/idioms.h"
#include "ref/fold.h"

namespace ingot::lowering {
namespace {

Shape row_shape(Value rows) { return subshape(rows.shape(), 1, rows.rank()); }

/// For at most one step, or an empty state, which need no loop.
Recurrence without_loop(Builder& b, const Recurrence& start, const Dim& steps, const Step& step) {
  Recurrence only = start;
  for (Value& rows : only.rows) {
    if (rows) rows = steps == 1 ? pick(b, rows, 0, 0) : b.full(rows.dtype(), row_shape(rows), 0);
  }
  Recurrence result = step(b, only);
  for (Value& row : result.rows) row = b.broadcast(row, joined({steps}, row.shape()));
  if (steps == 0) result.state = start.state;
  return result;
}

/// Whether the value is made of constants by views, and by at most one concat on the way to each.
bool is_rearranged_constant(Value value, bool may_join = true) {
  while (is_view(value.node->op)) value = value.input(0);
  const auto is_plain = [](Value part) { return is_rearranged_constant(part, /*may_join=*/false); };
  return value.as<op::Constant>() != nullptr ||
         (may_join && value.as<op::Concat>() && std::ranges::all_of(value.node->inputs, is_plain));
}

/// Repeats such a value in another graph, where it is folded and a target can then pack it.
Value copied(Builder& body, Value value) {
  std::vector<const Node*> views;
  for (; is_view(value.node->op); value = value.input(0)) views.push_back(value.node);
  std::vector<Value> parts;
  for (const Value& part : value.node->inputs) parts.push_back(copied(body, part));
  Value copy = body.emit(value.node->op, std::move(parts));
  for (auto view = views.rbegin(); view != views.rend(); ++view) copy = body.emit((*view)->op, {copy});
  return copy;
}

}  // namespace

Recurrence recur(Builder& b, const Recurrence& start, const Step& step) {
  const Dim steps = start.rows.at(0).dim(0);
  if (steps == 0 || steps == 1 || is_empty(start.state.at(0))) return without_loop(b, start, steps, step);

  const auto graph = std::make_shared<Graph>(b.graph().symbols());
  Builder body(*graph, ref::fold_small);
  body.set_origin(b.origin());
  const Value iteration = graph->add_input({DType::i64, {}}, *b.origin());
  std::vector<Value> operands = {b.size(steps), b.scalar(DType::boolean, 1)};
  const auto parameter = [&](Value outer) {
    operands.push_back(outer);
    return graph->add_input(outer.type(), *b.origin());
  };
  Recurrence inside = start;
  for (Value& state : inside.state) state = parameter(state);
  for (Value& rows : inside.rows) {
    if (rows) rows = body.gather(parameter(rows), iteration, 0);
  }
  for (Value& weight : inside.weights) {
    if (weight) weight = is_rearranged_constant(weight) ? copied(body, weight) : parameter(weight);
  }

  const Recurrence next = step(body, inside);
  std::vector<Value> outputs = {body.scalar(DType::boolean, 1)};
  outputs.insert(outputs.end(), next.state.begin(), next.state.end());
  outputs.insert(outputs.end(), next.rows.begin(), next.rows.end());
  graph->set_outputs(std::move(outputs));
  graph->tidy();

  const auto state_count = static_cast<int>(start.state.size());
  const std::vector<Value> results = b.emit_all(op::Loop{graph, state_count, steps}, std::move(operands));
  return {.state = {results.begin(), results.begin() + state_count},
          .rows = {results.begin() + state_count, results.end() - 1}};
}

}  // namespace ingot::lowering
