#include "ir/graph.h"

#include <algorithm>
#include <utility>

#include "base/check.h"

namespace ingot {
namespace {

Value current(Value value) {
  while (!value.node->replacements.empty()) value = value.node->replacements[value.index];
  return value;
}

std::vector<TensorType> infer_types(const Op& op, const std::vector<Value>& inputs) {
  std::vector<const TensorType*> types;
  types.reserve(inputs.size());
  for (const Value& input : inputs) types.push_back(&input.type());
  return infer(op, types);
}

/// Guards each size to stay positive or to stay zero, so that no kernel has to consider both.
void guard_sizes(TensorType& type) {
  for (Dim& size : type.shape) {
    if (size.sample() < 0) fail<ModelError>("the shape {} has a negative size", samples(type.shape));
    if (!size.is_constant() && !decide_less(0, size)) size = size.fix();
  }
  checked_mul(product(to_shape(samples(type.shape))).sample(),
              static_cast<std::int64_t>(size_of(type.dtype)));
}

bool follows_from_constants(const Node& node) {
  const bool varies = std::visit(
      Overloaded{
          [](const op::Input&) { return true; },
          [](const op::Random&) { return true; },
          [](const op::Sizes& sizes) { return !is_static(sizes.values); },
          [](const op::Slice& slice) { return !is_static(slice.starts); },
          [](const op::Pad& pad) { return !is_static(pad.before); },
          [](const op::CheckIndex& check) { return !check.limit.is_constant(); },
          [](const op::Attention& attention) { return !attention.causal_offset.value_or(0).is_constant(); },
          [](const auto& other) {
            if constexpr (requires { other.window; }) {
              return !std::ranges::all_of(other.window,
                                          [](const WindowAxis& axis) { return axis.pad.is_constant(); });
            }
            return false;
          },
      },
      node.op);
  return !varies && !binds_symbols(node.op) && subgraphs(node.op).empty() &&
         std::ranges::all_of(node.inputs, [](Value input) { return input.node->is_constant; }) &&
         std::ranges::all_of(node.types, [](const TensorType& type) { return is_static(type.shape); });
}

}  // namespace

bool binds_symbols(const Op& op) {
  return std::holds_alternative<op::ReadSizes>(op) || std::holds_alternative<op::HostCall>(op);
}

Node& Graph::add(Op op, std::vector<Value> inputs, Origin origin) {
  static const Origin unnamed = std::make_shared<const std::string>();
  auto node = std::make_unique<Node>();
  for (Value& input : inputs) input = current(input);
  node->types = infer_types(op, inputs);
  for (TensorType& type : node->types) guard_sizes(type);
  for (const Value& input : inputs) ++input.node->uses;
  node->op = std::move(op);
  node->inputs = std::move(inputs);
  node->origin = origin ? std::move(origin) : unnamed;
  node->id = static_cast<int>(nodes_.size());
  node->is_constant = follows_from_constants(*node);
  return *nodes_.emplace_back(std::move(node));
}

Value Graph::add_input(TensorType type, std::string name) {
  const op::Input input{static_cast<int>(inputs_.size()), std::move(type)};
  return inputs_.emplace_back(add(input, {}, std::make_shared<const std::string>(std::move(name))).result());
}

void Graph::set_outputs(std::vector<Value> outputs) {
  outputs_ = std::move(outputs);
  for (const Value& output : outputs_) ++output.node->uses;
}

void Graph::replace(Node& node, std::vector<Value> values) {
  INGOT_CHECK(values.size() == node.types.size() && node.replacements.empty() && !node.as<op::Input>());
  for (std::size_t i = 0; i < values.size(); ++i) {
    values[i] = current(values[i]);
    const TensorType& type = values[i].type();
    if (values[i].node == &node || type.dtype != node.types[i].dtype ||
        !std::ranges::equal(type.shape, node.types[i].shape, decide_equal)) {
      fail<InternalError>("a bug in Ingot: {} of '{}' gives {}, and cannot be replaced by {} giving {}",
                          name_of(node.op), *node.origin, node.types[i], name_of(values[i].node->op), type);
    }
    values[i].node->uses += node.uses;
  }
  node.replacements = std::move(values);
}

void Graph::update_inputs(Node& node) {
  for (Value& input : node.inputs) input = current(input);
  node.is_constant = follows_from_constants(node);
}

void Graph::tidy() {
  for (Value& output : outputs_) output = current(output);

  enum class Mark : std::uint8_t { dead, live, open, placed };
  std::vector<Mark> marks(nodes_.size(), Mark::dead);
  std::vector<Node*> stack;
  for (const Value& output : outputs_) stack.push_back(output.node);
  for (const auto& node : nodes_) {
    if (node->as<op::Input>() || (binds_symbols(node->op) && node->replacements.empty()))
      stack.push_back(node.get());
  }
  while (!stack.empty()) {
    Node* node = stack.back();
    stack.pop_back();
    if (std::exchange(marks[node->id], Mark::live) == Mark::live) continue;
    for (Value& input : node->inputs) stack.push_back((input = current(input)).node);
  }

  // Each live node keeps its place, and a replacement takes that of the node it replaced.
  std::vector<Node*> order;
  for (const auto& place : nodes_) {
    stack.push_back(place->replacements.empty() ? place.get() : current(place->result()).node);
    while (!stack.empty()) {
      Node* node = stack.back();
      Mark& mark = marks[node->id];
      if (mark == Mark::live) {
        mark = Mark::open;
        for (auto input = node->inputs.rbegin(); input != node->inputs.rend(); ++input) {
          INGOT_CHECK(marks[input->node->id] != Mark::open);
          stack.push_back(input->node);
        }
        continue;
      }
      stack.pop_back();
      if (mark == Mark::open) {
        mark = Mark::placed;
        order.push_back(node);
      }
    }
  }

  std::vector<std::unique_ptr<Node>> kept;
  kept.reserve(order.size());
  for (Node* node : order) {
    kept.push_back(std::move(nodes_[node->id]));
    node->id = static_cast<int>(kept.size()) - 1;
    node->uses = 0;
    node->is_constant = follows_from_constants(*node);
    for (const Value& input : node->inputs) ++input.node->uses;
  }
  for (const Value& output : outputs_) ++output.node->uses;
  nodes_ = std::move(kept);
}

std::vector<Weight> weights_of(const Graph& graph) {
  std::vector<Weight> weights;
  for (const auto& node : graph.nodes()) {
    if (const auto* constant = node->as<op::Constant>()) weights.push_back(constant->value);
  }
  return weights;
}

Value updated_input(Value update) {
  while (update.as<op::Update>()) update = update.input(0);
  return update;
}

namespace {

/// A target may put off any computation until its result is read, so it is not enough that the readers of the
/// old rows come first: nothing may follow from them but through the Update.
void verify_update(const Graph& graph, const Node& update) {
  const Value old = update.inputs[0];
  if (!updated_input(old).as<op::Input>()) fail<ModelError>("it does not work in an input");
  if (old.as<op::Input>() && old.node->uses == 1) return;
  std::vector<bool> follows(graph.nodes().size());
  const auto is_stale = [&](Value value) { return value == old || follows[value.node->id]; };
  for (const auto& node : graph.nodes()) {
    follows[node->id] = node.get() != &update && std::ranges::any_of(node->inputs, is_stale);
  }
  if (std::ranges::any_of(graph.outputs(), is_stale))
    fail<ModelError>("what it overwrites is read afterwards");
}

}  // namespace

void verify(const Graph& graph, std::string_view after_pass) {
  for (const auto& node : graph.nodes()) {
    try {
      for (const Value& input : node->inputs) {
        if (input.node->id >= node->id || graph.nodes()[input.node->id].get() != input.node) {
          fail<ModelError>("it reads a value that is not defined before it");
        }
      }
      const std::vector<TensorType> types = infer_types(node->op, node->inputs);
      const auto agree = [](const TensorType& a, const TensorType& b) {
        return a.dtype == b.dtype && samples(a.shape) == samples(b.shape);
      };
      if (!std::ranges::equal(types, node->types, agree))
        fail<ModelError>("it gives {}, not {}", types, node->types);
      if (node->as<op::Update>()) verify_update(graph, *node);
    } catch (const ModelError& error) {
      fail<InternalError>("a bug in Ingot: after {}, {} of '{}' is invalid: {}", after_pass,
                          name_of(node->op), *node->origin, error.what());
    }
    for (const Graph* subgraph : subgraphs(node->op)) verify(*subgraph, after_pass);
  }
}

}  // namespace ingot
