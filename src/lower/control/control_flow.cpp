// If and SequenceMap. A condition that is known picks its branch now. Otherwise both branches become
// subgraphs of a Branch, if their results have the same types. Failing that, the host reads the condition,
// and a guard specialises the plan to the branch taken.
#include "lower/control/control_flow.h"

#include <algorithm>

#include "lower/operators.h"
#include "ref/fold.h"

namespace ingot::lowering {
namespace {

/// The names in `graph` of the node's outputs that something reads.
std::vector<std::string> wanted_names(const Context& c, const ModelGraph& graph) {
  INGOT_REQUIRE(std::ssize(graph.outputs) == c.output_count(), "it has {} outputs, but its graph '{}' has {}",
                c.output_count(), graph.name, graph.outputs.size());
  std::vector<std::string> names;
  for (int i = 0; i < c.output_count(); ++i) {
    if (c.wants(i)) names.push_back(graph.outputs[i].name);
  }
  return names;
}

void set_wanted_outputs(Context& c, std::vector<Operand> operands) {
  auto next = operands.begin();
  for (int i = 0; i < c.output_count(); ++i) {
    if (c.wants(i)) c.set_output(i, std::move(*next++));
  }
}

/// Nothing if the branches cannot share one plan. A branch that does not lower may never be taken.
std::optional<std::vector<Operand>> emit_branch(Context& c, Value condition) {
  Subgraphs graphs(c, 2);
  std::vector<Flattened> results;
  for (const char* name : {"then_branch", "else_branch"}) {
    const ModelGraph& branch = c.graph(name);
    const std::vector<std::string> wanted = wanted_names(c, branch);
    try {
      results.emplace_back(graphs.lower(static_cast<int>(results.size()), branch, {}, wanted));
    } catch (const NeedsHost&) {
      return std::nullopt;
    } catch (const ModelError&) {
      return std::nullopt;
    }
  }
  if (!results[0].matches(results[1])) return std::nullopt;
  if (results[0].values.empty()) return unflatten_all(results[0].ports, {});
  std::vector<Value> operands = graphs.captured();
  operands.insert(operands.begin(), condition);
  const op::Branch branch = {graphs.finish(0, results[0].values), graphs.finish(1, results[1].values)};
  return unflatten_all(results[0].ports, c.b.emit_all(branch, std::move(operands)));
}

void lower_if(Context& c) {
  const Value condition = as_condition(c.b, c.operand(0), "the condition");
  std::optional<bool> taken = known_condition(condition);
  if (!taken) {
    if (auto results = emit_branch(c, condition)) return set_wanted_outputs(c, std::move(*results));
    taken = c.integers_of(condition)[0] != 0;
  }
  const ModelGraph& branch = c.graph(*taken ? "then_branch" : "else_branch");
  set_wanted_outputs(c, Scope(&c.scope).lower(branch, {}, wanted_names(c, branch)));
}

void lower_sequence_map(Context& c) {
  const ModelGraph& body = c.graph("body");
  const std::vector<std::string> wanted = wanted_names(c, body);
  const std::size_t length = c.sequence(0).items.size();
  std::vector<Operand> results(wanted.size(), Sequence());
  for (std::size_t item = 0; item < length; ++item) {
    std::vector<Operand> inputs;
    for (int i = 0; i < c.input_count(); ++i) {
      const auto* sequence = std::get_if<Sequence>(&c.operand(i));
      INGOT_REQUIRE(sequence == nullptr || sequence->items.size() == length,
                    "input {} has {} items, but the first has {}", i, sequence->items.size(), length);
      inputs.emplace_back(sequence != nullptr ? sequence->items[item] : c.input(i));
    }
    const std::vector<Operand> outputs = Scope(&c.scope).lower(body, std::move(inputs), wanted);
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      INGOT_REQUIRE(std::holds_alternative<Value>(outputs[i]), "the body's output '{}' is not a tensor",
                    wanted[i]);
      std::get<Sequence>(results[i]).items.push_back(std::get<Value>(outputs[i]));
    }
  }
  set_wanted_outputs(c, std::move(results));
}

}  // namespace

Subgraphs::Subgraphs(Context& context, int count) : context_(context) {
  for (int i = 0; i < count; ++i) {
    graphs_.push_back(std::make_shared<Graph>(context.b.graph().symbols()));
    builders_.emplace_back(*graphs_.back(), ref::fold_small).set_origin(context.b.origin());
  }
}

Value Subgraphs::capture(int number, Value outer) {
  // What is known outside stays known inside, where it may decide a shape or be packed as a weight.
  Builder& b = builder(number);
  if (const auto known = outer.node->is_constant ? ref::known_tensor(outer) : std::nullopt)
    return b.constant(*known);
  if (auto sizes = ref::known_sizes(outer))
    return b.cast(b.sizes(std::move(*sizes), outer.shape()), outer.dtype());
  const auto [entry, is_new] = inputs_.try_emplace(outer);
  if (is_new) {
    captured_.push_back(outer);
    for (const auto& graph : graphs_)
      entry->second.push_back(graph->add_input(outer.type(), *outer.node->origin));
  }
  return entry->second[number];
}

std::vector<Operand> Subgraphs::lower(int number, const ModelGraph& source, std::vector<Operand> inputs,
                                      const std::vector<std::string>& wanted) {
  Scope scope(&context_.scope, builder(number), [&](Value outer) { return capture(number, outer); });
  return scope.lower(source, std::move(inputs), wanted);
}

std::shared_ptr<Graph> Subgraphs::finish(int number, std::vector<Value> outputs) {
  graphs_[number]->set_outputs(std::move(outputs));
  graphs_[number]->tidy();
  return graphs_[number];
}

Flattened::Flattened(std::span<const Operand> operands) {
  for (const Operand& operand : operands) ports.push_back(flatten(operand, values));
}

bool Flattened::matches(const Flattened& other) const {
  const auto look_alike = [](Value a, Value b) {
    return a.dtype() == b.dtype() && samples(a.shape()) == samples(b.shape());
  };
  const auto stay_alike = [](Value a, Value b) {
    return std::ranges::equal(a.shape(), b.shape(), decide_equal);
  };
  return ports == other.ports && std::ranges::equal(values, other.values, look_alike) &&
         std::ranges::equal(values, other.values, stay_alike);
}

std::vector<Operand> unflatten_all(const std::vector<Port>& ports, std::span<const Value> values) {
  std::vector<Operand> operands;
  for (const Port& port : ports) operands.push_back(unflatten(port, values));
  return operands;
}

std::optional<bool> known_condition(Value condition) {
  const std::optional<Tensor> known = ref::known_tensor(condition);
  return known ? std::optional(known->to_integers()[0] != 0) : std::nullopt;
}

Value as_condition(Builder& b, const Operand& operand, const char* role) {
  const Value* value = std::get_if<Value>(&operand);
  INGOT_REQUIRE(
      value != nullptr && value->dtype() == DType::boolean && decide_equal(value->type().elements(), 1),
      "{} must be one bool, but is {}", role,
      value != nullptr ? to_string(value->type()) : std::string("not a tensor"));
  return b.reshape(*value, {});
}

void add_control_flow(OperatorTable& table) {
  table.add("If", lower_if);
  table.add("Loop", lower_loop);
  table.add("Scan", lower_scan);
  table.add("SequenceMap", lower_sequence_map);
}

}  // namespace ingot::lowering
