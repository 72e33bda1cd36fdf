// Finds where to round Q, K and V for the fused fp8 attention kernel. Each operand is traced back through
// reshapes, splits and constant scalings that nothing else reads, usually to the QKV projection, so that the
// GEMM's epilogue stores fp8 and no separate pass converts it. An absolute error in a score is a relative
// error in its softmax weight, so the expected score error decides whether it can bear fp8.
#include "quant/attention.h"

#include <algorithm>
#include <cmath>
#include <set>

namespace ingot::quant {
namespace {

/// The root mean square of the relative error of rounding to float8e4m3fn.
constexpr double fp8_rounding = 0.0265;

/// What a Mul or a Div by one constant number multiplies its first input by.
std::optional<double> factor_of(const ModelGraph& graph, const ModelNode& node) {
  const Tensor* number = is_any(node, {"Mul", "Div"}) ? float_constant(graph, input_of(node, 1)) : nullptr;
  if (number == nullptr || number->elements() != 1) return std::nullopt;
  return node.op_type == "Mul" ? number->to_doubles()[0] : 1 / number->to_doubles()[0];
}

/// The nodes that only move or scale values on their way to the operands, and to nowhere else.
std::set<const ModelNode*> feeders_of(const ModelGraph& graph, const Links& links,
                                      const std::array<Edge, 3>& operands) {
  std::set<const ModelNode*> feeders;
  const auto moves = [&](const ModelNode& node) {
    return is_any(node, {"Reshape", "Transpose", "Split", "Slice", "Squeeze", "Unsqueeze", "Identity"}) ||
           (is_any(node, {"Gather"}) && graph.initializers.contains(input_of(node, 1))) ||
           factor_of(graph, node);
  };
  for (const Edge& operand : operands) {
    for (const ModelNode* node = links.producer(operand.value()); node != nullptr && moves(*node);
         node = links.producer(input_of(*node, 0))) {
      feeders.insert(node);
    }
  }
  const auto is_within = [&](const ModelNode* reader) {
    return feeders.contains(reader) || is_any(*reader, {"Shape"}) ||
           std::ranges::count(operands, reader, &Edge::reader) > 0;
  };
  const auto leaks = [&](const std::string& value) {
    return links.is_exposed(value) || !std::ranges::all_of(links.readers(value), is_within);
  };
  // Addresses follow the graph's order, so a node's readers are settled before it is.
  for (const ModelNode* node : std::vector(feeders.rbegin(), feeders.rend())) {
    if (std::ranges::any_of(node->outputs, leaks)) feeders.erase(node);
  }
  return feeders;
}

}  // namespace

double FusedAttention::score_error(const Statistics& queries, const Statistics& keys) const {
  const ModelNode& node = *operands[0].reader;
  const std::int64_t heads =
      queries.shape.size() == 3 ? attribute_or<std::int64_t>(node, "q_num_heads", 1) : 1;
  const double head_size = static_cast<double>(queries.shape.back()) / static_cast<double>(heads);
  const double gain = scale ? std::abs(*scale) * std::sqrt(head_size) : 1;
  return gain * fp8_rounding * std::sqrt(2 * queries.mean_square(0) * keys.mean_square(0));
}

std::int64_t FusedAttention::key_count(const Extents& keys) const {
  return operands[0].reader->op_type == "MatMul" ? keys.back() : keys[keys.size() - 2];
}

std::optional<FusedAttention> as_fused_attention(const ModelGraph& graph, const Links& links,
                                                 const std::vector<const ModelNode*>& path) {
  const ModelNode& first = *path.front();
  const bool is_one_node = path.size() == 1;
  FusedAttention attention = {{Edge{&first, 0}, {&first, 1}, {path.back(), is_one_node ? 2 : 1}}};
  if (is_one_node) {
    // A cache of keys and values is joined to them inside the node.
    if (first.inputs.size() < 3 || first.outputs.size() > 1 || !input_of(first, 4).empty())
      return std::nullopt;
    if (first.attributes.contains("scale")) attention.scale = attribute_or(first, "scale", 1.0F);
  } else {
    if (links.producer(path.back()->inputs[0]) != path[path.size() - 2]) return std::nullopt;
    attention.scale = 1;
    for (const ModelNode* node : path) *attention.scale *= factor_of(graph, *node).value_or(1);
  }
  const std::set<const ModelNode*> feeders = feeders_of(graph, links, attention.operands);
  attention.sources = attention.operands;
  for (int i = 0; i < 3; ++i) {
    Edge& edge = attention.sources[i];
    while (feeders.contains(links.producer(edge.value()))) {
      edge = {links.producer(edge.value()), 0};
      attention.gains[i] *= std::abs(factor_of(graph, *edge.reader).value_or(1));
    }
    if (graph.initializers.contains(edge.value())) return std::nullopt;
  }
  return attention;
}

}  // namespace ingot::quant
