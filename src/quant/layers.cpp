// Finds the convolutions, GEMMs and attentions of a Model, and exempts those where fewer bits gain no speed
// or cannot be applied. Exporters spell attention out in many ways, so it is recognised loosely: a MatMul of
// two activations that reaches a Softmax, and then another MatMul, through a few elementwise steps.
#include "quant/layers.h"

#include <algorithm>

#include "opt/rewrite.h"

namespace ingot::quant {
namespace {

/// The steps, each a reader of the last, from `node` through arithmetic and reshaping to an operator `goal`.
bool find_path(const Links& links, const ModelNode& node, std::string_view goal,
               std::vector<const ModelNode*>& path) {
  constexpr std::size_t longest = 14;
  if (path.size() >= longest) return false;
  for (const ModelNode* reader : links.readers(node.outputs[0])) {
    path.push_back(reader);
    if (is_any(*reader, {goal})) return true;
    if (is_any(*reader, {"Mul", "Div", "Add", "Sub", "Max", "Where", "Cast", "Reshape", "Identity", "Dropout",
                         "Tanh"}) &&
        find_path(links, *reader, goal, path)) {
      return true;
    }
    path.pop_back();
  }
  return false;
}

bool is_padded(const ModelNode& conv, std::int64_t taps) {
  if (attribute_or<std::string>(conv, "auto_pad", "").starts_with("SAME")) return taps > 1;
  const auto pads = attribute_or<std::vector<std::int64_t>>(conv, "pads", {});
  return std::any_of(pads.begin(), pads.end(), [](std::int64_t pad) { return pad != 0; });
}

/// Sets the layer's kind and weights, and says why it does not suit 8 bits.
std::string classify(Layer& layer, const ModelGraph& graph) {
  const ModelNode& node = *layer.node;
  const Tensor* constant = float_constant(graph, node.inputs[1]);
  if (graph.initializers.contains(node.inputs[0])) return "its first operand is a constant";
  if (node.op_type == "MatMul" && !graph.initializers.contains(node.inputs[1])) return "";
  if (constant == nullptr || constant->elements() == 0)
    return "its weights are not a constant of 16- or 32-bit floats";
  if (node.op_type == "Conv" ? constant->rank() < 3 : constant->rank() != 2)
    return "its weights are not one matrix";
  if (attribute_or<std::int64_t>(node, "transA", 0) != 0) return "its input is transposed";

  const std::int64_t groups = attribute_or<std::int64_t>(node, "group", 1);
  if (groups < 1 || constant->shape()[0] % groups != 0) return "its groups do not divide its channels";
  const bool outputs_first = node.op_type == "Conv" || attribute_or<std::int64_t>(node, "transB", 0) != 0;
  layer.weights = {*constant, outputs_first ? 0 : 1, groups};
  layer.kind = node.op_type == "Conv" ? Layer::Kind::convolution : Layer::Kind::projection;
  layer.is_padded = is_padded(node, layer.weights.taps());
  if (groups > 1 && layer.weights.channels() == groups) return "a depthwise convolution gains nothing";
  // Such layers decode boxes and transform coordinates.
  constexpr std::int64_t longest_transform = 4;
  if (layer.weights.outputs() == 1 || layer.weights.depth() <= longest_transform)
    return "it is too small to gain";
  return "";
}

/// The nodes of the attention that starts at `node`, if one does.
std::vector<const ModelNode*> attention_path(const ModelGraph& graph, const Links& links,
                                             const ModelNode& node) {
  std::vector<const ModelNode*> path = {&node};
  const bool is_spelt_out = is_any(node, {"MatMul"}) && !graph.initializers.contains(input_of(node, 1)) &&
                            find_path(links, node, "Softmax", path) &&
                            find_path(links, *path.back(), "MatMul", path);
  if (!is_spelt_out && !is_any(node, {"Attention"})) path.clear();
  return path;
}

}  // namespace

std::set<const ModelNode*> attention_nodes(const ModelGraph& graph, const Links& links) {
  std::set<const ModelNode*> nodes;
  for (const ModelNode& node : graph.nodes) {
    const std::vector<const ModelNode*> path = attention_path(graph, links, node);
    if (path.size() > 1) nodes.insert(path.begin(), path.end());
  }
  return nodes;
}

std::vector<Layer> find_layers(const ModelGraph& graph, const Links& links, const Job& job) {
  const std::set<const ModelNode*> attention = attention_nodes(graph, links);
  const auto is_dequantized = [&](std::string value) {
    const ModelNode* producer = links.producer(value);
    while (producer != nullptr && is_any(*producer, {"Transpose"}))
      producer = links.producer(input_of(*producer, 0));
    return producer != nullptr && producer->op_type == "DequantizeLinear";
  };
  const auto is_kept = [&](const ModelNode* node) {
    return opt::matches_any(job.options.keep_float, std::make_shared<const std::string>(label_of(*node)));
  };
  const bool fuses =
      job.options.precision == Precision::fp8 && (job.settings.attention || job.has_fp8_attention);
  std::set<const ModelNode*> second_products;
  std::vector<Layer> layers;
  for (const ModelNode& node : graph.nodes) {
    if (node.inputs.size() < 2 || second_products.contains(&node)) continue;
    const auto path = fuses ? attention_path(graph, links, node) : std::vector<const ModelNode*>();
    const auto fused = path.empty() ? std::nullopt : as_fused_attention(graph, links, path);
    if (!fused && !is_any(node, {"Conv", "Gemm", "MatMul"})) continue;
    Layer& layer = layers.emplace_back(Layer{.node = &node, .attention = fused});
    if (fused) {
      layer.kind = Layer::Kind::attention;
      second_products.insert(path.back());
    } else {
      layer.exemption = classify(layer, graph);
    }
    if (is_kept(&node) || (fused && std::ranges::any_of(path, is_kept))) {
      layer.exemption = "keep_float names it";
    } else if (is_dequantized(fused ? fused->sources[1].value() : node.inputs[1])) {
      layer.exemption = "it arrived quantized";
    } else if (layer.kind == Layer::Kind::product && attention.contains(&node) && !job.settings.attention) {
      layer.exemption = "it is part of attention";
    }
  }
  return layers;
}

std::vector<int> unexempted(const std::vector<Layer>& layers) {
  std::vector<int> found;
  for (int i = 0; i < std::ssize(layers); ++i) {
    if (layers[i].exemption.empty()) found.push_back(i);
  }
  return found;
}

}  // namespace ingot::quant

namespace ingot {

bool has_quantized_operators(const ModelGraph& graph) {
  for (const ModelNode& node : graph.nodes) {
    for (const char* part : {"uantize", "QLinear", "Integer", "QGemm", "NBits"}) {
      if (node.op_type.find(part) != std::string::npos) return true;
    }
    for (const ModelGraph* nested : nested_graphs(node)) {
      if (has_quantized_operators(*nested)) return true;
    }
  }
  return false;
}

}  // namespace ingot
