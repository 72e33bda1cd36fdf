#include "partition.h"

#include <fmt/core.h>

#include <algorithm>
#include <set>
#include <unordered_map>

#include "context_model.h"
#include "graph.h"
#include "ingot/inspect.h"
#include "ingot/program.h"
#include "messages.h"

namespace ingot::ort {
namespace {

/// Operators that Ingot has, but not with every attribute. Only lowering one shows which it is.
bool has_refused_forms(const ModelNode& node) {
  return node.op_type == "DequantizePacked" || node.attributes.contains("pool_strings") ||
         (node.domain == "com.microsoft" &&
          (node.op_type.ends_with("Attention") || node.op_type == "RotaryEmbedding")) ||
         node.attributes.contains("weight_prepacked");
}

void try_lowering(const OrtGraph* graph, const OrtNode* node, const Overrides& overrides) {
  Model model = read_model(graph, {node}, overrides);
  for (const OrtValueInfo* value : values_made(node)) model.graph.outputs.push_back({name_of(value)});
  try {
    compile(std::move(model), {.target = "ref"});
  } catch (const UnsupportedError&) {
    throw;
  } catch (const ModelError& error) {
    report(LogLevel::debug, "a node does not lower alone: {}", error.what());
  }
}

/// ONNX Runtime would pass no value that the session has for a weight inside a fused node.
bool holds_override(const OrtGraph* nested, const Overrides& overrides) {
  return std::ranges::any_of(weights_within(nested),
                             [&](const std::string& name) { return overrides.contains(name); });
}

void require_node(const OrtGraph* graph, const OrtNode* source, const Overrides& overrides) {
  const char* owner = get<const char*>(api->Node_GetEpName, source);
  if (owner != nullptr && *owner != 0) throw UnsupportedError(fmt::format("{} has it", owner));
  const ModelNode identity = {.domain = get<const char*>(api->Node_GetDomain, source),
                              .op_type = get<const char*>(api->Node_GetOperatorType, source)};
  static const std::vector<std::string> supported = supported_operators();
  if (!std::ranges::binary_search(supported, operator_name(identity)))
    throw UnsupportedError("Ingot lacks the operator");
  for (const auto& values : {values_read(source), values_made(source)}) {
    for (const OrtValueInfo* value : values) {
      if (!describe(value).unsupported_type.empty())
        throw UnsupportedError(fmt::format("Ingot lacks the type of '{}'", name_of(value)));
    }
  }
  const auto nested = graphs_within(source);
  for (const auto& [name, inner] : nested) {
    if (holds_override(inner, overrides))
      throw UnsupportedError(fmt::format("the session replaces a weight in its {}", name));
    for (const OrtNode* node : nodes_of(inner)) require_node(inner, node, overrides);
  }
  if (nested.empty() && has_refused_forms(read_node(source))) try_lowering(graph, source, overrides);
}

bool is_supported(const OrtGraph* graph, const OrtNode* node, const Overrides& overrides) {
  try {
    require_node(graph, node, overrides);
    return true;
  } catch (const UnsupportedError& error) {
    report(LogLevel::info, "node '{}' ({}) is left to other providers: {}",
           get<const char*>(api->Node_GetName, node), get<const char*>(api->Node_GetOperatorType, node),
           error.what());
    return false;
  }
}

/// A compiled node can exchange only tensors of whole bytes with ONNX Runtime.
bool can_cross(const OrtValueInfo* value, const Overrides& overrides) {
  const ValueInfo info = describe(value);
  const bool is_packed = info.dtype && *info.dtype != DType::boolean && bits_of(*info.dtype) < 8;
  return overrides.is_fixed(value) || !(info.is_sequence || info.is_optional || is_packed);
}

class Partitioner {
 public:
  Partitioner(const OrtGraph* graph, const Overrides& overrides) {
    std::unordered_map<std::string, int> producers;
    for (const OrtNode* node : nodes_of(graph)) {
      const int number = static_cast<int>(entries_.size());
      Entry& entry =
          entries_.emplace_back(Entry{node, !is_own_context(node) && is_supported(graph, node, overrides)});
      for (const OrtValueInfo* value : values_read(node)) {
        const auto producer = producers.find(name_of(value));
        if (producer != producers.end()) {
          entry.sources.push_back({producer->second, can_cross(value, overrides)});
          entries_[producer->second].readers.push_back(number);
        } else if (!can_cross(value, overrides)) {
          entry.is_taken = false;
        }
      }
      for (const OrtValueInfo* value : values_made(node)) {
        producers[name_of(value)] = number;
        if (!get<bool>(api->ValueInfo_IsGraphOutput, value)) continue;
        entry.makes_output = true;
        if (!can_cross(value, overrides)) entry.is_taken = false;
      }
    }
  }

  std::vector<std::vector<const OrtNode*>> groups() {
    do {
      number_turns();
    } while (drop_bad_crossings());
    std::map<int, std::vector<const OrtNode*>> by_turn;
    std::vector<std::vector<const OrtNode*>> result;
    std::set<int> useful_turns;
    for (const Entry& entry : entries_) {
      if (entry.is_taken) by_turn[entry.turn].push_back(entry.node);
      const auto reads_later = [&](int reader) { return entries_[reader].turn != entry.turn; };
      if (entry.makes_output || std::ranges::any_of(entry.readers, reads_later))
        useful_turns.insert(entry.turn);
      if (is_own_context(entry.node)) result.push_back({entry.node});
    }
    // An EPContext node must have an output.
    for (auto& [turn, nodes] : by_turn) {
      if (useful_turns.contains(turn)) result.push_back(std::move(nodes));
    }
    return result;
  }

 private:
  struct Source {
    int producer;
    bool can_cross;
  };
  struct Entry {
    const OrtNode* node;
    bool is_taken;
    bool makes_output = false;
    std::vector<Source> sources;
    std::vector<int> readers;
    /// Other providers have the even turns, and Ingot the odd ones.
    int turn = 0;
  };

  void number_turns() {
    for (Entry& entry : entries_) {
      entry.turn = 0;
      for (const Source& source : entry.sources)
        entry.turn = std::max(entry.turn, entries_[source.producer].turn);
      entry.turn += (entry.turn + (entry.is_taken ? 1 : 0)) % 2;
    }
    // As late as possible, so that the dequantizing of weights lands with the layer that reads them.
    for (auto entry = entries_.rbegin(); entry != entries_.rend(); ++entry) {
      if (!entry->is_taken || entry->readers.empty()) continue;
      int first = INT32_MAX;
      for (const int reader : entry->readers) first = std::min(first, entries_[reader].turn);
      entry->turn = first - 1 + first % 2;
    }
  }

  bool drop_bad_crossings() {
    bool has_dropped = false;
    for (Entry& entry : entries_) {
      for (const Source& source : entry.sources) {
        Entry& producer = entries_[source.producer];
        if (source.can_cross || producer.turn == entry.turn || !(producer.is_taken || entry.is_taken))
          continue;
        producer.is_taken = entry.is_taken = false;
        has_dropped = true;
      }
    }
    return has_dropped;
  }

  std::vector<Entry> entries_;
};

}  // namespace

std::vector<std::vector<const OrtNode*>> partition(const OrtGraph* graph, const Overrides& overrides) {
  // Nested graphs are offered first. One that Ingot has all of is taken later, with the node that holds it.
  if (get<const OrtNode*>(api->Graph_GetParentNode, graph) != nullptr && !holds_override(graph, overrides) &&
      std::ranges::all_of(nodes_of(graph),
                          [&](const OrtNode* node) { return is_supported(graph, node, overrides); })) {
    return {};
  }
  return Partitioner(graph, overrides).groups();
}

}  // namespace ingot::ort
