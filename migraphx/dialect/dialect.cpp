#include "dialect/dialect.h"

#include <algorithm>
#include <memory>
#include <set>
#include <utility>

#include "data/text.h"
#include "dialect/rewriter.h"
#include "ingot/inspect.h"
#include "ingot/model_node.h"

namespace ingot::mgx {
namespace {

constexpr const char* contrib = "com.microsoft";

bool is_supported(const std::string& name) {
  static const Names all = supported_operators();
  return std::ranges::binary_search(all, name);
}

template <class T>
T* attribute(ModelNode& node, const char* name) {
  const auto found = node.attributes.find(name);
  return found != node.attributes.end() ? std::get_if<T>(&found->second) : nullptr;
}

bool has_input(const ModelNode& node, std::size_t number) {
  return number < node.inputs.size() && !node.inputs[number].empty();
}

/// Nothing unless it is known.
std::optional<Extents> sizes_of_input(const Rewriter& r, const ModelNode& node, std::size_t number) {
  return has_input(node, number) ? r.sizes_of(node.inputs[number]) : std::nullopt;
}

bool has_several_elements(const std::optional<Extents>& sizes) {
  return sizes && std::ranges::any_of(*sizes, [](std::int64_t size) { return size > 1; });
}

/// Two names are both ONNX's and ONNX Runtime's, from opset 23 on.
bool lacks_its_domain(const Rewriter& r, const ModelNode& node) {
  if (!node.domain.empty() || !is_supported(fmt::format("{}.{}", contrib, node.op_type))) return false;
  if (node.op_type == "Attention") return node.attributes.contains("num_heads");
  if (node.op_type == "RotaryEmbedding") return r.opset_of(node) < 23;
  return !is_supported(node.op_type);
}

void retype_attributes(ModelNode& node) {
  for (auto& [name, value] : node.attributes) {
    const auto* whole = std::get_if<std::int64_t>(&value);
    const auto* list = std::get_if<Extents>(&value);
    if (whole != nullptr && is_among(name, "alpha beta bias clip epsilon gamma high lambd low mean scale")) {
      value = static_cast<float>(*whole);
    } else if (list != nullptr && list->size() == 1 &&
               is_among(name, "axis detect_negative detect_positive")) {
      value = std::int64_t{list->front()};
    }
  }
  // A threshold of zero stands for none.
  if (const auto* clip = attribute<float>(node, "clip"); clip != nullptr && *clip == 0)
    node.attributes.erase("clip");
  if (auto* padding = attribute<std::string>(node, "auto_pad"); padding != nullptr && *padding == "SAME")
    *padding = "SAME_LOWER";
}

/// Forms that the node's opset has left behind, or never had.
void restate_operands(Rewriter& r, ModelNode& node) {
  const std::string& op = node.op_type;
  if (is_among(op, "Add And Div Mul Or Pow Sub Xor") && node.attributes.contains("axis") &&
      attribute_or<std::int64_t>(node, "broadcast", 0) != 0)
    node.opset = std::min(r.opset_of(node), 6);
  if (op == "TopK" && !has_input(node, 1) && node.attributes.contains("k"))
    node.opset = std::min(r.opset_of(node), 9);
  if (op == "Upsample" && !has_input(node, 1) && has_input(node, 2))
    node.inputs.erase(node.inputs.begin() + 1);
  if (const auto* lengths = attribute<Extents>(node, "sequence_lens");
      lengths != nullptr && op == "ReverseSequence" && node.inputs.size() == 1) {
    node.inputs.push_back(r.integers(*lengths));
    node.attributes.erase("sequence_lens");
  }
  if (op != "If") return;
  // The node may name only the first of its branches' results.
  for (const char* name : {"then_branch", "else_branch"}) {
    auto* branch = attribute<std::shared_ptr<const ModelGraph>>(node, name);
    if (branch == nullptr || (*branch)->outputs.size() <= node.outputs.size()) continue;
    const auto shorter = std::make_shared<ModelGraph>(**branch);
    shorter->outputs.resize(node.outputs.size());
    *branch = shorter;
  }
}

void restate_contrib_operands(Rewriter& r, ModelNode& node) {
  // With packed heads, a vector of at most one element holds the place of the keys and of the values.
  for (std::size_t i = 1; node.op_type == "GroupQueryAttention" && i <= 2; ++i) {
    const std::optional<Extents> sizes = sizes_of_input(r, node, i);
    if (sizes && sizes->size() <= 1 && !has_several_elements(sizes)) node.inputs[i].clear();
  }
  if (node.op_type == "FastGelu" && sizes_of_input(r, node, 1).value_or(Extents()).size() > 1)
    node.inputs = {r.add("Add", {node.inputs[0], node.inputs[1]})};
}

void constant_fill(Rewriter& r, ModelNode node) {
  const std::optional<DType> type = dtype_from_onnx(attribute_or<std::int64_t>(node, "dtype", 1));
  const bool reads_shape = attribute_or<std::int64_t>(node, "input_as_shape", 0) != 0;
  if (!type || has_input(node, 0) == node.attributes.contains("shape") ||
      (reads_shape && !has_input(node, 0))) {
    fail<ModelError>(
        "node '{}' (ConstantFill) needs a known dtype, and either an input or the attribute 'shape'",
        label_of(node));
  }
  std::string shape = !has_input(node, 0) ? r.integers(attribute_or(node, "shape", Extents()))
                      : reads_shape       ? r.cast(node.inputs[0], DType::i64)
                                          : r.add("Shape", {node.inputs[0]});
  if (const auto* extra = attribute<Extents>(node, "extra_shape"))
    shape = r.add("Concat", {shape, r.integers(*extra)}, {{"axis", std::int64_t{0}}});
  const double value =
      attribute_or(node, "value", static_cast<float>(attribute_or<std::int64_t>(node, "value", 0)));
  r.define(node.outputs[0], "ConstantOfShape", {shape},
           {{"value", Tensor::from_doubles(*type, {1}, {&value, 1})}});
}

bool is_one_bag(const Rewriter& r, const ModelNode& node) {
  const Tensor offsets = has_input(node, 2) ? r.constant_of(node.inputs[2]) : Tensor();
  const std::int64_t mode = attribute_or<std::int64_t>(node, "mode", 0);
  return attribute_or<std::string>(node, "operator", "") == "embedding_bag" && node.inputs.size() == 3 &&
         offsets.defined() && offsets.to_integers() == Extents{0} && mode >= 0 && mode <= 2;
}

void embedding_bag(Rewriter& r, const ModelNode& node) {
  constexpr const char* reductions[] = {"ReduceSum", "ReduceMean", "ReduceMax"};
  r.define(node.outputs[0], reductions[attribute_or<std::int64_t>(node, "mode", 0)],
           {r.add("Gather", {node.inputs[0], node.inputs[1]}), r.integers({0})});
}

/// MIGraphX gives a vector of scales to the left operand's columns, so they cannot wait for the product.
void product_of_dequantized(Rewriter& r, ModelNode node) {
  node.inputs.resize(7);
  const auto real = [&](std::size_t side) {
    return r.add("DequantizeLinear", {node.inputs[side], node.inputs[2 + side], node.inputs[4 + side]},
                 {{"axis", std::int64_t{-1}}});
  };
  const std::string product = r.add("MatMul", {real(0), real(1)});
  if (node.inputs[6].empty()) return r.define(node.outputs[0], "Identity", {product});
  r.define(node.outputs[0], "Add", {product, node.inputs[6]});
}

void clip_by_tensors(Rewriter& r, const ModelNode& node) {
  std::string x = node.inputs[0];
  if (has_input(node, 1)) x = r.add("Max", {x, node.inputs[1]});
  if (has_input(node, 2)) x = r.add("Min", {x, node.inputs[2]});
  r.define(node.outputs[0], "Identity", {x});
}

void restate(Rewriter& r, ModelNode node) {
  if (lacks_its_domain(r, node)) {
    const std::optional<Extents> scales = sizes_of_input(r, node, 2);
    if (node.op_type == "MatMulIntegerToFloat" && has_several_elements(scales) && scales->size() == 1)
      return product_of_dequantized(r, std::move(node));
    node.domain = contrib;
    node.opset = 1;
  }
  if (node.domain.empty() || node.domain == contrib) retype_attributes(node);
  if (node.domain == contrib) restate_contrib_operands(r, node);
  if (!node.domain.empty()) return r.keep(std::move(node));
  if (node.op_type == "ConstantFill") return constant_fill(r, std::move(node));
  if (node.op_type == "ATen" && is_one_bag(r, node)) return embedding_bag(r, node);
  if (node.op_type == "Clip" &&
      (has_several_elements(sizes_of_input(r, node, 1)) || has_several_elements(sizes_of_input(r, node, 2))))
    return clip_by_tensors(r, node);
  restate_operands(r, node);
  r.keep(std::move(node));
}

}  // namespace

void restate_dialect(Model& model) { Rewriter::apply(model, restate); }

const Names& onnx_operators() {
  static const Names all = [] {
    std::set<std::string> names = {"ConstantFill"};
    for (const std::string& name : supported_operators()) {
      if (!name.starts_with("ingot.")) names.insert(name.substr(name.rfind('.') + 1));
    }
    return Names(names.begin(), names.end());
  }();
  return all;
}

}  // namespace ingot::mgx
