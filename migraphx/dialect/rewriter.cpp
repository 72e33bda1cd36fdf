#include "dialect/rewriter.h"

#include <algorithm>
#include <memory>
#include <utility>

#include "data/text.h"
#include "ingot/model_node.h"

namespace ingot::mgx {
namespace {

bool only_moves(const ModelNode& node) {
  return node.domain.empty() &&
         is_among(
             node.op_type,
             "Compress Concat DepthToSpace Expand Flatten Gather GatherElements GatherND Identity Reshape "
             "ReverseSequence Slice SpaceToDepth Split Squeeze Tile Transpose Unsqueeze");
}

}  // namespace

bool is_arithmetic(const ModelNode& node) {
  return node.domain.empty() &&
         is_among(
             node.op_type,
             "Abs Acos Acosh Add Asin Asinh Atan Atanh AveragePool BatchNormalization Ceil Celu Clip Conv "
             "ConvTranspose Cos Cosh CumSum Div Einsum Elu Erf Exp Floor Gelu Gemm GlobalAveragePool "
             "GlobalLpPool GlobalMaxPool GroupNormalization HardSigmoid HardSwish Hardmax "
             "InstanceNormalization LRN LayerNormalization LeakyRelu Log LogSoftmax LpNormalization LpPool "
             "MatMul Max MaxPool Mean MeanVarianceNormalization Min Mish Mod Mul Neg PRelu Pad Pow "
             "Reciprocal "
             "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd "
             "ReduceSum ReduceSumSquare Relu Resize Round ScatterElements ScatterND Selu Shrink Sigmoid Sign "
             "Sin Sinh Softmax Softplus Softsign Sqrt Sub Sum Tan Tanh ThresholdedRelu TopK Trilu");
}

void Rewriter::apply(Model& model, const Rule& rule) {
  const auto opset = model.opsets.find("");
  Rewriter(rule, opset != model.opsets.end() ? opset->second : written_opset).rewrite(model.graph);
}

void Rewriter::rewrite(ModelGraph& graph) {
  for (const ValueInfo& input : graph.inputs) {
    Facts& facts = facts_[input.name] = {};
    if (input.is_sequence || input.is_optional) continue;
    facts.type = input.dtype;
    if (!input.shape) continue;
    facts.sizes.emplace();
    for (const DeclaredDim& axis : *input.shape) facts.sizes->push_back(axis.size.value_or(-1));
  }
  for (const auto& [name, tensor] : graph.initializers)
    facts_[name] = tensor.defined() ? Facts{tensor.dtype(), tensor.shape(), tensor} : Facts();
  std::vector<ModelNode> outer = std::exchange(nodes_, {});
  for (ModelNode& node : graph.nodes) {
    for (auto& attribute : node.attributes) {
      auto* nested = std::get_if<std::shared_ptr<const ModelGraph>>(&attribute.second);
      if (nested == nullptr) continue;
      const auto body = std::make_shared<ModelGraph>(**nested);
      rewrite(*body);
      *nested = body;
    }
    const auto named = std::ranges::find_if_not(node.outputs, &std::string::empty);
    if (named == node.outputs.end()) continue;
    stem_ = *named;
    rule_(*this, std::move(node));
  }
  graph.nodes = std::exchange(nodes_, std::move(outer));
}

Rewriter::Facts Rewriter::facts_about(const std::string& value) const {
  const auto found = facts_.find(value);
  return found != facts_.end() ? found->second : Facts();
}

Rewriter::Facts Rewriter::facts_of(const ModelNode& node, std::size_t output) const {
  const auto operand = [&](std::size_t i) {
    return i < node.inputs.size() ? facts_about(node.inputs[i]) : Facts();
  };
  const auto named_type = [&](const char* name) {
    return dtype_from_onnx(attribute_or<std::int64_t>(node, name, 0));
  };
  const std::string& op = node.op_type;
  if (!node.domain.empty()) return {};
  if (op == "Constant") {
    const Tensor value = attribute_or(node, "value", Tensor());
    return value.defined() ? Facts{value.dtype(), value.shape(), value} : Facts();
  }
  if (op == "Identity") return operand(0);
  if (op == "Cast") return {named_type("to"), operand(0).sizes};
  if (op == "CastLike" || op == "Where") return {operand(1).type};
  if (op == "QuantizeLinear") return {operand(2).type ? operand(2).type : named_type("output_dtype")};
  if (op == "If" && !nested_graphs(node).empty()) {
    const std::vector<ValueInfo>& results = nested_graphs(node).back()->outputs;
    return output < results.size() ? Facts{type_of(results[output].name)} : Facts();
  }
  return only_moves(node) || (output == 0 && is_arithmetic(node)) ? Facts{operand(0).type} : Facts();
}

void Rewriter::keep(ModelNode node) {
  for (std::size_t i = 0; i < node.outputs.size(); ++i) {
    if (!node.outputs[i].empty()) facts_[node.outputs[i]] = facts_of(node, i);
  }
  nodes_.push_back(std::move(node));
}

std::string Rewriter::fresh() {
  std::string name;
  do {
    name = fmt::format("{}@{}", stem_, ++count_);
  } while (facts_.contains(name));
  facts_[name] = {};
  return name;
}

std::string Rewriter::add(std::string op_type, Names inputs, Attributes attributes) {
  std::string output = fresh();
  define(output, std::move(op_type), std::move(inputs), std::move(attributes));
  return output;
}

void Rewriter::define(std::string output, std::string op_type, Names inputs, Attributes attributes) {
  keep({"",
        "",
        std::move(op_type),
        std::move(inputs),
        {std::move(output)},
        std::move(attributes),
        written_opset});
}

std::string Rewriter::integers(const Extents& numbers) {
  return constant(Tensor::from_integers(DType::i64, {std::ssize(numbers)}, numbers));
}

std::string Rewriter::cast(const std::string& value, DType type) {
  return type_of(value) == type ? value : add("Cast", {value}, {{"to", static_cast<std::int64_t>(type)}});
}

}  // namespace ingot::mgx
