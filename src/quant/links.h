#pragma once

#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "ingot/model_node.h"
#include "ingot/options.h"

namespace ingot::quant {

using Names = std::vector<std::string>;

/// Whether the node is one of these operators of the default domain.
bool is_any(const ModelNode& node, std::initializer_list<std::string_view> op_types);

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

/// Drops the nodes and initializers that the `wanted` values do not need.
void prune(ModelGraph& graph, const Names& wanted);

/// The values that a rewrite must keep: the model's outputs, those that the options ask for, and the state's.
Names exposed_values(const ModelGraph& graph, const Options& options);

}  // namespace ingot::quant
