// ONNX asks for nodes in topological order, but not every exporter keeps to it. A depth-first search restores
// it and leaves a sorted graph as it is; its stack is explicit, as a chain may be a million nodes long. A
// subgraph captures outer values by name alone, so its free names count as inputs of the node that holds it.
#include "model/graph_order.h"

#include <unordered_map>
#include <unordered_set>

#include "base/check.h"

namespace ingot {
namespace {

/// Visits each graph once, however many nodes share it.
class NameFinder {
 public:
  const std::vector<std::string>& outer_names(const ModelGraph& graph) {
    if (const auto found = found_.find(&graph); found != found_.end()) return found->second;
    std::unordered_set<std::string> known;
    for (const ValueInfo& input : graph.inputs) known.insert(input.name);
    for (const auto& initializer : graph.initializers) known.insert(initializer.first);
    std::vector<std::string> names;
    const auto note = [&](const std::string& name) {
      if (known.insert(name).second) names.push_back(name);
    };
    for (const ModelNode& node : graph.nodes) {
      for (const std::string& name : names_read(node)) note(name);
      known.insert(node.outputs.begin(), node.outputs.end());
    }
    for (const ValueInfo& output : graph.outputs) note(output.name);
    return found_[&graph] = std::move(names);
  }

  std::vector<std::string> names_read(const ModelNode& node) {
    std::vector<std::string> names = node.inputs;
    std::erase(names, "");
    for (const ModelGraph* graph : nested_graphs(node)) {
      for (const std::string& name : outer_names(*graph)) names.push_back(name);
    }
    return names;
  }

 private:
  std::unordered_map<const ModelGraph*, std::vector<std::string>> found_;
};

}  // namespace

std::vector<const ModelGraph*> nested_graphs(const ModelNode& node) {
  std::vector<const ModelGraph*> graphs;
  for (const auto& [name, attribute] : node.attributes) {
    const auto* graph = std::get_if<std::shared_ptr<const ModelGraph>>(&attribute);
    if (graph != nullptr && *graph != nullptr) graphs.push_back(graph->get());
  }
  return graphs;
}

std::vector<std::string> outer_names(const ModelGraph& graph) { return NameFinder().outer_names(graph); }

std::vector<std::string> names_read(const ModelNode& node) { return NameFinder().names_read(node); }

void sort_nodes(ModelGraph& graph) {
  std::vector<ModelNode>& nodes = graph.nodes;
  std::unordered_map<std::string_view, std::size_t> producers;
  for (std::size_t i = 0; i < nodes.size(); ++i) {
    for (const std::string& name : nodes[i].outputs) {
      if (name.empty()) continue;
      if (const auto [first, is_new] = producers.emplace(name, i); !is_new) {
        fail<ModelError>("nodes '{}' and '{}' both define '{}'", label_of(nodes[first->second]),
                         label_of(nodes[i]), name);
      }
    }
  }

  enum class Mark : std::uint8_t { unseen, open, placed };
  std::vector<Mark> marks(nodes.size(), Mark::unseen);
  std::vector<std::size_t> order;
  std::vector<std::size_t> stack;
  for (std::size_t i = nodes.size(); i-- > 0;) stack.push_back(i);
  while (!stack.empty()) {
    const std::size_t current = stack.back();
    if (marks[current] != Mark::unseen) {
      if (marks[current] == Mark::open) order.push_back(current);
      marks[current] = Mark::placed;
      stack.pop_back();
      continue;
    }
    marks[current] = Mark::open;
    for (const std::string& name : names_read(nodes[current])) {
      const auto producer = producers.find(name);
      if (producer == producers.end() || marks[producer->second] == Mark::placed) continue;
      if (marks[producer->second] == Mark::open) {
        fail<ModelError>("the graph has a cycle: node '{}' reads '{}', which depends on it",
                         label_of(nodes[current]), name);
      }
      stack.push_back(producer->second);
    }
  }

  std::vector<ModelNode> sorted;
  sorted.reserve(nodes.size());
  for (const std::size_t i : order) sorted.push_back(std::move(nodes[i]));
  nodes = std::move(sorted);
}

std::string label_of(const ModelNode& node) {
  if (!node.name.empty()) return node.name;
  for (const std::string& output : node.outputs) {
    if (!output.empty()) return node.op_type + ":" + output;
  }
  return node.op_type;
}

}  // namespace ingot
