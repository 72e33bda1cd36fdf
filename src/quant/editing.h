#pragma once

#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "ingot/model.h"

namespace ingot::quant {

using Names = std::vector<std::string>;
using Attributes = std::map<std::string, Attribute>;

/// Whether the node is one of these operators of the default domain.
bool is_any(const ModelNode& node, std::initializer_list<std::string_view> op_types);

template <class T>
T attribute_or(const ModelNode& node, const std::string& name, T fallback) {
  const auto found = node.attributes.find(name);
  const T* value = found != node.attributes.end() ? std::get_if<T>(&found->second) : nullptr;
  return value != nullptr ? *value : fallback;
}

/// Empty if the node leaves that input out.
std::string input_of(const ModelNode& node, int number);
/// Null unless `name` is an initializer of float32, float16 or bfloat16.
const Tensor* float_constant(const ModelGraph& graph, const std::string& name);
bool is_quantizable(DType type);

/// Who makes and who reads each value of a graph, whose list of nodes must not change meanwhile.
class Links {
 public:
  /// `exposed` are the values that something outside the graph reads.
  Links(const ModelGraph& graph, const Names& exposed);

  const ModelNode* producer(const std::string& value) const;
  /// With the nodes whose subgraphs read it.
  const std::vector<const ModelNode*>& readers(const std::string& value) const;
  bool is_exposed(const std::string& value) const { return exposed_.contains(value); }
  /// Null if the value is exposed, or has any other number of readers.
  const ModelNode* only_reader(const std::string& value) const;

 private:
  std::unordered_map<std::string, const ModelNode*> producers_;
  std::unordered_map<std::string, std::vector<const ModelNode*>> readers_;
  std::unordered_set<std::string> exposed_;
};

/// Appends nodes and initializers to a graph, under names that nothing in it has.
class Editor {
 public:
  /// New nodes have the meaning that they have in `opset`.
  Editor(ModelGraph& graph, int opset);

  std::string fresh(const std::string& hint);
  std::string constant(const std::string& hint, Tensor value);
  std::string integers(const std::vector<std::int64_t>& values);
  /// Returns the node's one output, which is named after `hint`.
  std::string add(const std::string& hint, std::string op_type, Names inputs, Attributes attributes = {});
  /// For a node of another domain, or with several outputs.
  void append(ModelNode node) { graph_.nodes.push_back(std::move(node)); }

 private:
  void take_names(const ModelGraph& graph);

  ModelGraph& graph_;
  int opset_;
  std::unordered_set<std::string> taken_;
  std::unordered_map<std::string, int> repeats_;
};

/// Drops the nodes and initializers that the `wanted` values do not need.
void prune(ModelGraph& graph, const Names& wanted);

}  // namespace ingot::quant
