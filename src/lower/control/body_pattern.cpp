#include "lower/control/body_pattern.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "ingot/model_node.h"
#include "lower/control/control_flow.h"
#include "ref/fold.h"

namespace ingot::lowering {
namespace {

/// The name of an If's only result in one of its branches, or "".
std::string result_of(const ModelNode& branch, bool if_true) {
  const auto graph = attribute_or<std::shared_ptr<const ModelGraph>>(
      branch, if_true ? "then_branch" : "else_branch", nullptr);
  return graph && graph->outputs.size() == 1 ? graph->outputs[0].name : "";
}

bool is_a(const ModelNode* node, const char* op_type, std::size_t inputs) {
  return node != nullptr && node->domain.empty() && node->op_type == op_type &&
         node->inputs.size() == inputs && attribute_or<std::int64_t>(*node, "axis", 0) == 0;
}

}  // namespace

bool is_same_value(Value a, Value b) {
  return a == b ||
         (a.type() == b.type() && ref::known_sizes(a) && ref::known_sizes(a) == ref::known_sizes(b));
}

BodyPatterns::BodyPatterns(Context& c, const ModelGraph& body) : c_(c) { add_graph(body); }

void BodyPatterns::add_graph(const ModelGraph& graph) {
  const auto define = [&](const std::string& name, const ModelNode* maker) {
    can_match_ &= name.empty() || makers_.emplace(name, maker).second;
  };
  for (const ValueInfo& input : graph.inputs) {
    define(input.name, nullptr);
    varying_.insert(input.name);
  }
  for (const auto& [name, tensor] : graph.initializers) {
    define(name, nullptr);
    invariants_.initializers.emplace(name, tensor);
  }
  for (const ModelNode& node : graph.nodes) {
    const std::vector<const ModelGraph*> nested = nested_graphs(node);
    for (const ModelGraph* inner : nested) add_graph(*inner);
    for (const std::string& output : node.outputs) define(output, &node);
    const auto varies = [&](const std::string& name) { return varying_.contains(name); };
    if (nested.empty() && std::ranges::none_of(node.inputs, varies)) {
      invariants_.nodes.push_back(node);
    } else {
      varying_.insert(node.outputs.begin(), node.outputs.end());
    }
  }
}

std::string BodyPatterns::resolved(std::string name) {
  while (varying_.contains(name) && makers_.contains(name)) {
    const ModelNode* node = makers_.at(name);
    if (is_a(node, "Identity", 1)) {
      name = node->inputs[0];
      continue;
    }
    const Value first =
        is_a(node, "CastLike", 2) || is_a(node, "If", 1) ? invariant(node->inputs[0]) : Value();
    if (!first || !ref::known_sizes(first)) break;
    const std::optional<bool> is_taken = node->op_type == "If" ? known_condition(first) : std::nullopt;
    if (node->op_type == "If" && !is_taken) break;
    name = is_taken ? result_of(*node, *is_taken) : node->inputs[0];
  }
  return name;
}

const ModelNode* BodyPatterns::maker_of(const std::string& name) {
  const auto found = makers_.find(resolved(name));
  return found != makers_.end() ? found->second : nullptr;
}

Value BodyPatterns::invariant(const std::string& name) {
  const std::string source = resolved(name);
  if (source.empty() || varying_.contains(source)) return {};
  const Operand operand = Scope(&c_.scope).lower(invariants_, {}, {source})[0];
  return std::holds_alternative<Value>(operand) ? std::get<Value>(operand) : Value();
}

BodyPatterns::Pattern BodyPatterns::named(const std::string& name) {
  return [this, name](const std::string& other) { return resolved(other) == resolved(name); };
}

BodyPatterns::Pattern BodyPatterns::bound(Value& value) {
  return [this, &value](const std::string& name) {
    const Value found = invariant(name);
    if (!value) value = found;
    return found && is_same_value(found, value);
  };
}

BodyPatterns::Pattern BodyPatterns::size(const Dim& size) {
  return [this, size](const std::string& name) {
    const Value value = invariant(name);
    return value && ref::known_sizes(value) == std::vector{size};
  };
}

BodyPatterns::Pattern BodyPatterns::zeros() {
  return [this](const std::string& name) {
    const Value value = invariant(name);
    const std::optional<Tensor> known = value ? ref::known_tensor(value) : std::nullopt;
    return known && std::ranges::all_of(known->to_doubles(), [](double x) { return x == 0; });
  };
}

BodyPatterns::Pattern BodyPatterns::node(const char* op_type, std::vector<Pattern> inputs) {
  return [this, op_type, inputs = std::move(inputs)](const std::string& name) {
    const ModelNode* found = maker_of(name);
    return is_a(found, op_type, inputs.size()) &&
           std::ranges::equal(inputs, found->inputs, [](const Pattern& pattern, const std::string& input) {
             return pattern(input);
           });
  };
}

BodyPatterns::Pattern BodyPatterns::along(const char* op_type, Pattern input, std::int64_t axis,
                                          bool keeps_axis) {
  return [this, op_type, input = std::move(input), axis, keeps_axis](const std::string& name) {
    const ModelNode* found = maker_of(name);
    if (found == nullptr || (attribute_or<std::int64_t>(*found, "keepdims", 1) != 0) != keeps_axis)
      return false;
    return attribute_or(*found, "axes", Extents()) == Extents{axis}
               ? node(op_type, {input})(name)
               : node(op_type, {input, size(axis)})(name);
  };
}

BodyPatterns::Pattern BodyPatterns::branch(Pattern condition, Pattern if_true, Pattern if_false) {
  return [this, is_branch = node("If", {std::move(condition)}), if_true = std::move(if_true),
          if_false = std::move(if_false)](const std::string& name) {
    return is_branch(name) && if_true(result_of(*maker_of(name), true)) &&
           if_false(result_of(*maker_of(name), false));
  };
}

BodyPatterns::Pattern BodyPatterns::either(Pattern first, Pattern second) {
  return [first = std::move(first), second = std::move(second)](const std::string& name) {
    return first(name) || second(name);
  };
}

}  // namespace ingot::lowering
