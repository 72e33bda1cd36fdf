#include "quant/links.h"

#include <algorithm>

namespace ingot::quant {

bool is_any(const ModelNode& node, std::initializer_list<std::string_view> op_types) {
  return node.domain.empty() && !node.outputs.empty() &&
         std::find(op_types.begin(), op_types.end(), node.op_type) != op_types.end();
}

std::string input_of(const ModelNode& node, int number) {
  return number < std::ssize(node.inputs) ? node.inputs[number] : "";
}

bool is_quantizable(DType type) { return type == DType::f32 || type == DType::f16 || type == DType::bf16; }

const Tensor* float_constant(const ModelGraph& graph, const std::string& name) {
  const auto found = graph.initializers.find(name);
  if (found == graph.initializers.end() || !found->second.defined()) return nullptr;
  return is_quantizable(found->second.dtype()) ? &found->second : nullptr;
}

Links::Links(const ModelGraph& graph, const Names& exposed) : exposed_(exposed.begin(), exposed.end()) {
  for (const ModelNode& node : graph.nodes) {
    for (const std::string& name : names_read(node)) readers_[name].push_back(&node);
    for (const std::string& name : node.outputs) {
      if (!name.empty()) producers_[name] = &node;
    }
  }
}

const ModelNode* Links::producer(const std::string& value) const {
  const auto found = producers_.find(value);
  return found != producers_.end() ? found->second : nullptr;
}

const std::vector<const ModelNode*>& Links::readers(const std::string& value) const {
  static const std::vector<const ModelNode*> none;
  const auto found = readers_.find(value);
  return found != readers_.end() ? found->second : none;
}

const ModelNode* Links::only_reader(const std::string& value) const {
  return readers(value).size() == 1 && !is_exposed(value) ? readers(value)[0] : nullptr;
}

void prune(ModelGraph& graph, const Names& wanted) {
  std::unordered_set<std::string> read(wanted.begin(), wanted.end());
  std::vector<ModelNode> needed;
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    const auto is_read = [&](const std::string& name) { return read.contains(name); };
    if (std::none_of(node->outputs.begin(), node->outputs.end(), is_read)) continue;
    for (const std::string& name : names_read(*node)) read.insert(name);
    needed.push_back(std::move(*node));
  }
  std::reverse(needed.begin(), needed.end());
  graph.nodes = std::move(needed);
  std::erase_if(graph.initializers, [&](const auto& entry) { return !read.contains(entry.first); });
}

Names exposed_values(const ModelGraph& graph, const Options& options) {
  Names exposed = options.outputs;
  for (const ValueInfo& output : graph.outputs) exposed.push_back(output.name);
  for (const auto& [input, output] : options.state) exposed.push_back(output);
  return exposed;
}

}  // namespace ingot::quant
