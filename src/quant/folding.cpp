// Constant folding and batch norm folding, ahead of quantization. The optimiser does both too, but only after
// lowering, and weights must be rounded as they will finally be multiplied: a batch norm's gain changes each
// output channel's range. After quantization, smoothing's shift and scale fold into the layer norm before
// them, where they cost nothing.
#include "quant/folding.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "ingot/model_builder.h"
#include "quant/weights.h"

namespace ingot::quant {
namespace {

/// The values that follow from initializers by plain arithmetic, and that a layer, a norm or a body reads.
Names computed_weights(const ModelGraph& graph) {
  std::set<std::string> computed;
  std::set<std::string> wanted;
  const auto is_constant = [&](const std::string& name) {
    return name.empty() || computed.contains(name) || graph.initializers.contains(name);
  };
  for (const ModelNode& node : graph.nodes) {
    if (is_any(node, {"Constant", "Identity", "Cast", "Transpose", "Reshape", "Squeeze", "Unsqueeze", "Slice",
                      "Split", "Concat", "Add", "Sub", "Mul", "Div", "Sqrt", "ReduceL2"}) &&
        std::all_of(node.inputs.begin(), node.inputs.end(), is_constant)) {
      computed.insert(node.outputs.begin(), node.outputs.end());
    } else if (is_any(node, {"Conv", "Gemm", "MatMul", "BatchNormalization", "LayerNormalization", "If",
                             "Loop", "Scan"})) {
      for (const std::string& name : names_read(node)) {
        if (!name.empty() && computed.contains(name)) wanted.insert(name);
      }
    }
  }
  return {wanted.begin(), wanted.end()};
}

void evaluate_weights(Model& model, const Job& job) {
  const Names names = computed_weights(model.graph);
  if (names.empty()) return;
  Model constants = model;
  constants.graph.inputs.clear();
  for (auto& [name, datum] : job.compile(std::move(constants), {.target = "ref", .outputs = names}).run({})) {
    model.graph.initializers[name] = std::get<Tensor>(datum);
  }
  ModelBuilder builder(std::move(model));
  for (ModelNode& node : builder.graph().nodes) {
    for (std::string& name : node.outputs) {
      if (builder.graph().initializers.contains(name)) name = builder.fresh(name);
    }
  }
  model = builder.build();
}

/// A constant's elements, if it has exactly this shape. One that is left out is `absent` throughout.
std::optional<std::vector<double>> vector_of(const ModelGraph& graph, const std::string& name,
                                             std::int64_t length,
                                             std::optional<double> absent = std::nullopt) {
  if (name.empty() && absent) return std::vector<double>(length, *absent);
  const Tensor* constant = float_constant(graph, name);
  if (constant == nullptr || constant->shape() != Extents{length}) return std::nullopt;
  return constant->to_doubles();
}

/// Gives `node` the result of its only reader, which `prune` then drops.
void absorb(ModelNode& node, ModelNode& reader) {
  node.outputs[0] = reader.outputs[0];
  reader.outputs.clear();
}

ModelNode& editable(ModelGraph& graph, const ModelNode* node) {
  return graph.nodes[node - graph.nodes.data()];
}

void fold_batch_norm(ModelBuilder& builder, ModelNode& conv, ModelNode& norm) {
  const ModelGraph& graph = builder.graph();
  const Tensor* weights = float_constant(graph, input_of(conv, 1));
  if (weights == nullptr || weights->rank() < 3 || weights->elements() == 0) return;
  if (norm.outputs.size() != 1 || attribute_or<std::int64_t>(norm, "training_mode", 0) != 0) return;
  const std::int64_t channels = weights->shape()[0];
  auto bias = vector_of(graph, input_of(conv, 2), channels, 0);
  auto gain = vector_of(graph, input_of(norm, 1), channels);
  const auto shift = vector_of(graph, input_of(norm, 2), channels);
  const auto mean = vector_of(graph, input_of(norm, 3), channels);
  const auto variance = vector_of(graph, input_of(norm, 4), channels);
  if (!bias || !gain || !shift || !mean || !variance) return;
  for (std::int64_t c = 0; c < channels; ++c) {
    (*gain)[c] /= std::sqrt((*variance)[c] + attribute_or(norm, "epsilon", 1e-5F));
    (*bias)[c] = ((*bias)[c] - (*mean)[c]) * (*gain)[c] + (*shift)[c];
  }
  conv.name = label_of(conv);
  conv.inputs = {
      conv.inputs[0], builder.constant(scaled_rows(*weights, *gain), conv.inputs[1] + "_folded"),
      builder.constant(Tensor::from_doubles(weights->dtype(), {channels}, *bias), conv.name + "_bias")};
  absorb(conv, norm);
}

bool fold_into_layer_norm(ModelBuilder& builder, ModelNode& norm, ModelNode& step) {
  const ModelGraph& graph = builder.graph();
  const Tensor* first = float_constant(graph, input_of(norm, 1));
  if (first == nullptr || first->rank() != 1) return false;
  const std::int64_t width = first->elements();
  std::vector<double> gain = first->to_doubles();
  auto bias = vector_of(graph, input_of(norm, 2), width, 0);
  const auto operand = vector_of(graph, input_of(step, 1), width);
  if (!bias || !operand) return false;
  for (std::int64_t c = 0; c < width; ++c) {
    if (step.op_type == "Add") {
      (*bias)[c] += (*operand)[c];
    } else {
      gain[c] *= (*operand)[c];
      (*bias)[c] *= (*operand)[c];
    }
  }
  norm.name = label_of(norm);
  norm.inputs = {norm.inputs[0],
                 builder.constant(Tensor::from_doubles(first->dtype(), {width}, gain), norm.name + "_gain"),
                 builder.constant(Tensor::from_doubles(first->dtype(), {width}, *bias), norm.name + "_bias")};
  absorb(norm, step);
  return true;
}

}  // namespace

void fold_weights(Model& model, const Job& job) {
  evaluate_weights(model, job);
  ModelBuilder builder(std::move(model));
  ModelGraph& graph = builder.graph();
  const Links links(graph, job.exposed);
  for (ModelNode& node : graph.nodes) {
    const ModelNode* reader = is_any(node, {"Conv"}) ? links.only_reader(node.outputs[0]) : nullptr;
    if (reader != nullptr && is_any(*reader, {"BatchNormalization"}))
      fold_batch_norm(builder, node, editable(graph, reader));
  }
  prune(graph, job.exposed);
  model = builder.build();
}

void fold_into_layer_norms(Model& model, const Names& exposed) {
  ModelBuilder builder(std::move(model));
  ModelGraph& graph = builder.graph();
  const Links links(graph, exposed);
  for (ModelNode& node : graph.nodes) {
    while (is_any(node, {"LayerNormalization"})) {
      const ModelNode* reader = links.only_reader(node.outputs[0]);
      if (reader == nullptr || !is_any(*reader, {"Mul", "Add"})) break;
      if (!fold_into_layer_norm(builder, node, editable(graph, reader))) break;
    }
  }
  prune(graph, exposed);
  model = builder.build();
}

}  // namespace ingot::quant
