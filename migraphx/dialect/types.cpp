// MIGraphX computes on operands of mixed types, and on fp8. ONNX does neither.
#include <algorithm>
#include <map>
#include <optional>
#include <set>
#include <utility>

#include "data/text.h"
#include "dialect/dialect.h"
#include "dialect/rewriter.h"

namespace ingot::mgx {
namespace {

constexpr const char* comparisons = "Equal Greater GreaterOrEqual Less LessOrEqual";

void promote(Rewriter& r, ModelNode node) {
  const bool needs_one_type =
      is_among(node.op_type, "Add Clip Div MatMul Max Mean Min Mod Mul PRelu Sub Sum") ||
      is_among(node.op_type, comparisons);
  if (!node.domain.empty() || !needs_one_type) return r.keep(std::move(node));
  std::optional<DType> common;
  for (const std::string& operand : node.inputs) {
    const std::optional<DType> type = r.type_of(operand);
    if (!type && !operand.empty()) return r.keep(std::move(node));
    if (type) common = common_type(common.value_or(*type), *type);
  }
  for (std::string& operand : node.inputs) {
    if (!operand.empty()) operand = r.cast(operand, *common);
  }
  r.keep(std::move(node));
}

void widen(Rewriter& r, ModelNode node) {
  const bool is_question = node.domain.empty() && (is_among(node.op_type, comparisons) ||
                                                   is_among(node.op_type, "ArgMax ArgMin NonZero"));
  if ((!is_question && !is_arithmetic(node)) || node.inputs.empty()) return r.keep(std::move(node));
  const DType type = r.type_of(node.inputs[0]).value_or(DType::f32);
  for (std::string& operand : node.inputs) {
    if (is_fp8(r.type_of(operand).value_or(DType::f32))) operand = r.cast(operand, DType::f32);
  }
  if (is_question || !is_fp8(type) || node.outputs[0].empty()) return r.keep(std::move(node));
  const std::string wide = r.fresh();
  const std::string result = std::exchange(node.outputs[0], wide);
  r.keep(std::move(node));
  r.define(result, "Cast", {wide}, {{"to", static_cast<std::int64_t>(type)}});
}

ModelNode cast_node(const std::string& from, const std::string& to, DType type) {
  return {"", "", "Cast", {from}, {to}, {{"to", static_cast<std::int64_t>(type)}}, written_opset};
}

}  // namespace

DType common_type(DType a, DType b) {
  if (a == b) return a;
  if (is_float(a) != is_float(b)) return is_float(a) ? a : b;
  if (bits_of(a) < bits_of(b)) std::swap(a, b);
  if (is_float(a)) return bits_of(a) > bits_of(b) ? a : DType::f32;
  const bool holds_both = bits_of(a) > bits_of(b) && (is_signed(a) || !is_signed(b));
  return holds_both ? a : bits_of(a) < 32 ? DType::i32 : DType::i64;
}

void promote_operands(Model& model) { Rewriter::apply(model, promote); }

void widen_fp8_arithmetic(Model& model) { Rewriter::apply(model, widen); }

void widen_fp8_interface(Model& model, Parameters& parameters) {
  const std::vector<Output> outputs = infer_outputs(model, parameters);
  std::map<std::string, std::string> narrow_names;
  std::vector<ModelNode> casts;
  for (ValueInfo& input : model.graph.inputs) {
    if (!is_fp8(input.dtype.value_or(DType::f32))) continue;
    casts.push_back(cast_node(input.name, narrow_names[input.name] = input.name + "@fp8", *input.dtype));
    input.dtype = DType::f32;
  }
  Rewriter::apply(model, [&](Rewriter& r, ModelNode node) {
    for (std::string& operand : node.inputs) {
      if (narrow_names.contains(operand)) operand = narrow_names[operand];
    }
    r.keep(std::move(node));
  });
  std::vector<ModelNode>& nodes = model.graph.nodes;
  nodes.insert(nodes.begin(), casts.begin(), casts.end());
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    if (!is_fp8(outputs[i].shape.type())) continue;
    ValueInfo& output = model.graph.outputs[i];
    const std::string narrow = narrow_names.contains(output.name) ? narrow_names[output.name] : output.name;
    output.name += fmt::format("@float{}", i);
    output.dtype = DType::f32;
    nodes.push_back(cast_node(narrow, output.name, DType::f32));
  }
  for (auto& [name, shape] : parameters) {
    if (narrow_names.contains(name)) shape = shape.with_type(DType::f32);
  }
}

}  // namespace ingot::mgx
