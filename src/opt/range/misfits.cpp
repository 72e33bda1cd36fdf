// Gathers the reasons to keep a node in float32. A forward pass marks the underflows, the readers of
// constants past float16's range, and the values that requests have overflowed. A backward pass then widens
// the whole residual stream behind a large sum.
#include "opt/range/misfits.h"

#include "opt/match.h"

namespace ingot::opt {
namespace {

/// Whether operand `i` is a constant that the node would find clamped, or infinite.
bool reads_large_constant(const Node& node, int i, const ValueBounds& bounds) {
  if (constant_of(view_chain(node.inputs[i]).source) == nullptr) return false;
  const Bounds constant = bounds(node.inputs[i]);
  if (const auto* elementwise = node.as<op::Elementwise>()) {
    if (elementwise->fn == Fn::min) return constant.low < -largest_half;
    if (elementwise->fn == Fn::max) return constant.high > largest_half;
  }
  const bool is_scale = weight_encoding(node.op) != nullptr && i == 2;
  return (is_scale ? bounds.of_weights(node) : constant).magnitude() > largest_half;
}

/// Whether the value adds to scores a mask that may hold the lowest float32.
bool adds_a_mask(Value value, const std::vector<bool>& follows_product, const ValueBounds& bounds) {
  return value.is(Fn::add) && std::ranges::any_of(value.node->inputs, [&](Value term) {
           return !follows_product[term.node->id] && bounds(term).low < -largest_half;
         });
}

}  // namespace

Misfits find_misfits(const Graph& graph, const ValueBounds& bounds, const Underflows& underflows,
                     const RangeFacts& facts) {
  const std::vector<bool> none(graph.nodes().size());
  Misfits misfits = {none, none};
  std::vector<bool> is_large = none;
  std::vector<bool> follows_product = none;
  for (const auto& node : graph.nodes()) {
    if (const auto underflow = underflows.find(node.get()); underflow != underflows.end()) {
      misfits.results[node->id] = underflow->second.gives_small;
      misfits.operands[node->id] = underflow->second.reads_small;
    }
    follows_product[node->id] =
        sums_products(*node) ||
        std::ranges::any_of(node->inputs, [&](Value x) -> bool { return follows_product[x.node->id]; });
    if (node->as<op::Softmax>()) {
      const Value scores = view_chain(node->inputs[0]).source;
      if (adds_a_mask(scores, follows_product, bounds)) misfits.results[scores.node->id] = true;
    }
    if (is_view(node->op)) {
      is_large[node->id] = is_large[node->inputs[0].node->id];
    } else {
      is_large[node->id] = !node->is_constant && facts.large.contains(*node->origin);
    }
    for (int i = 0; i < std::ssize(node->inputs); ++i) {
      if (node->inputs[i].dtype() != DType::f32 || is_mask(*node, i)) continue;
      if (is_large[node->inputs[i].node->id]) misfits.operands[node->id] = true;
      if (is_view(node->op) || !reads_large_constant(*node, i, bounds)) continue;
      misfits.operands[node->id] = true;
      // A table or a mask passes its large numbers on.
      if (!sums_products(*node)) is_large[node->id] = true;
    }
    if (is_large[node->id]) misfits.results[node->id] = true;
  }
  // A residual stream that is large at one depth is so at others for other requests, and costs little to keep
  // wide.
  for (auto entry = graph.nodes().rbegin(); entry != graph.nodes().rend(); ++entry) {
    Node& node = **entry;
    if (!is_large[node.id] || node.types.empty() || !node.result().is(Fn::add)) continue;
    for (const Value& term : node.inputs) is_large[term.node->id] = misfits.results[term.node->id] = true;
  }
  return misfits;
}

}  // namespace ingot::opt
