#include "lower/scope.h"

#include <algorithm>
#include <unordered_set>

#include "lower/operators.h"
#include "model/graph_order.h"

namespace ingot::lowering {

Port flatten(const Operand& operand, std::vector<Value>& values) {
  if (const auto* sequence = std::get_if<Sequence>(&operand)) {
    values.insert(values.end(), sequence->items.begin(), sequence->items.end());
    return {Port::Kind::sequence, static_cast<int>(sequence->items.size())};
  }
  if (std::holds_alternative<std::monostate>(operand)) return {Port::Kind::none, 0};
  values.push_back(std::get<Value>(operand));
  return {};
}

Operand unflatten(const Port& port, std::span<const Value>& values) {
  INGOT_CHECK(port.count <= std::ssize(values));
  const std::span<const Value> own = values.first(port.count);
  values = values.subspan(port.count);
  if (port.kind == Port::Kind::sequence) return Sequence{{own.begin(), own.end()}};
  return port.kind == Port::Kind::none ? Operand() : Operand(own[0]);
}

std::optional<std::int64_t> Session::observed(int symbol) const {
  const int index = symbol - given_symbols;
  if (index < 0 || index >= std::ssize(request.observed)) return std::nullopt;
  return request.observed[index];
}

std::vector<NeededNode> needed_nodes(const ModelGraph& graph, const std::vector<std::string>& wanted) {
  std::unordered_set<std::string> read(wanted.begin(), wanted.end());
  std::vector<NeededNode> needed;
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    std::vector<bool> outputs;
    for (const std::string& name : node->outputs) outputs.push_back(!name.empty() && read.contains(name));
    if (std::ranges::count(outputs, true) == 0) continue;
    for (std::string& name : names_read(*node)) read.insert(std::move(name));
    needed.push_back({&*node, std::move(outputs)});
  }
  std::ranges::reverse(needed);
  return needed;
}

std::vector<std::string> output_names(const ModelGraph& graph) {
  std::vector<std::string> names;
  for (const ValueInfo& output : graph.outputs) names.push_back(output.name);
  return names;
}

std::vector<Operand> Scope::lower(const ModelGraph& graph, std::vector<Operand> inputs) {
  return lower(graph, std::move(inputs), output_names(graph));
}

std::vector<Operand> Scope::lower(const ModelGraph& graph, std::vector<Operand> inputs,
                                  const std::vector<std::string>& wanted) {
  INGOT_CHECK(graph_ == nullptr);
  INGOT_REQUIRE(inputs.size() == graph.inputs.size(), "the graph '{}' has {} inputs, but is given {}",
                graph.name, graph.inputs.size(), inputs.size());
  graph_ = &graph;
  for (std::size_t i = 0; i < inputs.size(); ++i) operands_[graph.inputs[i].name] = std::move(inputs[i]);
  for (const NeededNode& needed : needed_nodes(graph, wanted)) lower_node(*needed.node, needed.outputs);
  std::vector<Operand> outputs;
  for (const std::string& name : wanted) outputs.push_back(find(name));
  return outputs;
}

namespace {

/// Names what a builder adds for as long as this lives.
class ScopedOrigin {
 public:
  ScopedOrigin(Builder& builder, const std::string& name) : builder_(builder), earlier_(builder.origin()) {
    builder.set_origin(std::make_shared<const std::string>(name));
  }
  ScopedOrigin(const ScopedOrigin&) = delete;
  ScopedOrigin& operator=(const ScopedOrigin&) = delete;
  ~ScopedOrigin() { builder_.set_origin(earlier_); }

 private:
  Builder& builder_;
  Origin earlier_;
};

}  // namespace

void Scope::lower_node(const ModelNode& node, const std::vector<bool>& wanted) {
  const std::string label = label_of(node);
  const ScopedOrigin origin(builder_, label);
  try {
    const auto entry = operator_table().entries().find(qualified_name(node));
    if (entry == operator_table().entries().end()) fail<UnsupportedError>("the operator is not supported");
    Context context(*this, node, wanted);
    std::visit(Overloaded{[&](OperatorTable::Single single) { context.set_output(0, single(context)); },
                          [&](OperatorTable::General general) { general(context); }},
               entry->second);
    for (int i = 0; i < context.output_count(); ++i) {
      if (!wanted[i]) continue;
      INGOT_REQUIRE(context.outputs()[i], "it has no output number {} to give '{}'", i, node.outputs[i]);
      operands_[node.outputs[i]] = std::move(*context.outputs()[i]);
    }
  } catch (const UnsupportedError& error) {
    fail<UnsupportedError>("node '{}' ({}): {}", label, qualified_name(node), error.what());
  } catch (const ModelError& error) {
    fail<ModelError>("node '{}' ({}): {}", label, qualified_name(node), error.what());
  }
}

const Operand& Scope::find(const std::string& name) {
  if (const auto known = operands_.find(name); known != operands_.end()) return known->second;
  if (graph_ != nullptr) {
    if (const auto initializer = graph_->initializers.find(name); initializer != graph_->initializers.end()) {
      if (!initializer->second.defined())
        fail<UnsupportedError>("'{}' holds strings or complex numbers", name);
      const ScopedOrigin origin(builder_, name);
      return operands_[name] = builder_.constant(initializer->second.to_host());
    }
  }
  INGOT_REQUIRE(outer_ != nullptr, "no input, initializer or earlier node defines '{}'", name);
  const Operand& outer = outer_->find(name);
  if (&outer_->builder_ == &builder_) return outer;
  std::vector<Value> values;
  const Port port = flatten(outer, values);
  for (Value& value : values) value = captured(value);
  std::span<const Value> rest = values;
  return operands_[name] = unflatten(port, rest);
}

Value Scope::captured(Value outer) {
  if (outer.as<op::Constant>() || outer.as<op::Sizes>()) return builder_.emit(outer.node->op, {});
  if (const auto known = captures_.find(outer); known != captures_.end()) return known->second;
  return captures_[outer] = capture_(outer);
}

}  // namespace ingot::lowering
