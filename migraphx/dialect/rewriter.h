#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "data/signature.h"
#include "ingot/model.h"

namespace ingot::mgx {

using Attributes = std::map<std::string, Attribute>;

/// The version of ONNX in which this layer writes its own nodes.
constexpr int written_opset = 21;

/// Passes each node of a model, in subgraphs too, to a rule that adds what replaces it. It knows of a value
/// what can be told without lowering: declarations, constants, and types that operators plainly hand on.
class Rewriter {
 public:
  using Rule = std::function<void(Rewriter&, ModelNode)>;
  static void apply(Model& model, const Rule& rule);

  void keep(ModelNode node);
  /// Adds a node, and returns its fresh output.
  std::string add(std::string op_type, Names inputs, Attributes attributes = {});
  /// Adds a node whose output is `output`.
  void define(std::string output, std::string op_type, Names inputs, Attributes attributes = {});
  std::string constant(const Tensor& tensor) { return add("Constant", {}, {{"value", tensor}}); }
  std::string integers(const Extents& numbers);
  std::string cast(const std::string& value, DType type);
  /// A name for a value near the node in hand.
  std::string fresh();

  /// The version of ONNX's own domain that the node means.
  int opset_of(const ModelNode& node) const { return node.opset.value_or(opset_); }
  std::optional<DType> type_of(const std::string& value) const { return facts_about(value).type; }
  /// A free axis has the size -1.
  std::optional<Extents> sizes_of(const std::string& value) const { return facts_about(value).sizes; }
  /// Undefined unless the value is a constant.
  Tensor constant_of(const std::string& value) const { return facts_about(value).constant; }

 private:
  struct Facts {
    std::optional<DType> type;
    std::optional<Extents> sizes;
    Tensor constant;
  };

  Rewriter(const Rule& rule, int opset) : rule_(rule), opset_(opset) {}
  void rewrite(ModelGraph& graph);
  Facts facts_about(const std::string& value) const;
  Facts facts_of(const ModelNode& node, std::size_t output) const;

  const Rule& rule_;
  int opset_;
  std::map<std::string, Facts> facts_;
  std::vector<ModelNode> nodes_;
  std::string stem_;
  int count_ = 0;
};

/// Whether the operator computes a first output of its first operand's type.
bool is_arithmetic(const ModelNode& node);

}  // namespace ingot::mgx
