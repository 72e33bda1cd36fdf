// Range analysis for float16, whose largest value is 65504. Calibration records the largest magnitude of each
// value that might be stored, and the producer and readers of one that comes near the limit stay in float32.
// Values that are bounded, only moved, or held in the fused attention kernel's float32 registers get no
// probe, as a probe forces a value into memory.
#include "quant/overflows.h"

#include <algorithm>

#include "base/elements.h"
#include "base/format.h"
#include "opt/rewrite.h"
#include "quant/scheme.h"
#include "quant/sharing.h"

namespace ingot::quant {
namespace {

/// Other data may reach further than the samples did.
constexpr double headroom = 2;
/// Larger values are masks, which the optimiser keeps wide by itself.
constexpr double least_mask = 1e30;

bool may_be_container(const ModelNode& node, std::size_t output);

bool body_gives_tensor(const ModelNode& node, const std::string& attribute, std::size_t output) {
  const auto body = attribute_or<std::shared_ptr<const ModelGraph>>(node, attribute, nullptr);
  if (!body || output >= body->outputs.size()) return false;
  const ValueInfo& info = body->outputs[output];
  if (info.is_sequence || info.is_optional) return false;
  return info.dtype || std::ranges::any_of(body->nodes, [&](const ModelNode& inner) {
           const auto made = std::ranges::find(inner.outputs, info.name);
           return made != inner.outputs.end() && !may_be_container(inner, made - inner.outputs.begin());
         });
}

/// Whether the output may be something other than a tensor.
bool may_be_container(const ModelNode& node, std::size_t output) {
  if (is_any(node, {"If"})) return !body_gives_tensor(node, "then_branch", output);
  if (is_any(node, {"Loop"})) return !body_gives_tensor(node, "body", 1 + output);
  return (node.op_type.find("Sequence") != std::string::npos &&
          !is_any(node, {"SequenceAt", "ConcatFromSequence", "ReverseSequence"})) ||
         node.op_type.starts_with("Optional") || is_any(node, {"Identity"});
}

/// Whether arithmetic makes the value. Once that is kept in float32, the optimiser keeps what reads it too.
bool is_computed_mask(const std::string& value, const Links& links) {
  const ModelNode* producer = links.producer(value);
  while (producer != nullptr && only_moves(*producer) && moved_inputs(*producer) == 1)
    producer = links.producer(producer->inputs[0]);
  return producer != nullptr && is_any(*producer, {"Mul", "Where"});
}

/// Fused attention takes its mask in float32, whatever the type of its other operands. One that is spelt out
/// may stay unfused, so its mask must stay wide without help.
bool takes_as_mask(const ModelNode& node, const std::string& value, const Links& links,
                   const std::set<const ModelNode*>& attention) {
  if (is_any(node, {"Attention"})) return input_of(node, 3) == value;
  return attention.contains(&node) && is_any(node, {"Add"}) && is_computed_mask(value, links);
}

}  // namespace

std::vector<Probe> with_overflow_probes(const ModelGraph& graph, const Links& links,
                                        std::vector<Probe> probes) {
  // The fused attention kernel holds its scores in float32.
  const std::set<const ModelNode*> attention = attention_nodes(graph, links);
  // The values that have a probe, that cannot be large, or that only rearrange such values.
  std::set<std::string> known;
  const auto watch = [&](const std::string& value) {
    known.insert(value);
    const auto& readers = links.readers(value);
    const bool is_score = attention.contains(links.producer(value)) &&
                          std::any_of(readers.begin(), readers.end(),
                                      [&](const ModelNode* node) { return attention.contains(node); });
    if (!is_score && (!readers.empty() || links.is_exposed(value)))
      probes.push_back({.value = value, .detail = Probe::Detail::magnitude});
  };
  for (const ValueInfo& input : graph.inputs) {
    if (!input.is_sequence && !input.is_optional) watch(input.name);
  }
  for (const ModelNode& node : graph.nodes) {
    const auto is_known = [&](const std::string& value) { return known.contains(value); };
    if (is_any(node, {"Shape", "Size", "Sigmoid", "Tanh", "Erf"}) ||
        (only_moves(node) &&
         std::all_of(node.inputs.begin(), node.inputs.begin() + moved_inputs(node), is_known))) {
      known.insert(node.outputs.begin(), node.outputs.end());
    } else if (!is_any(node, {"Constant"})) {
      for (std::size_t i = 0; i < node.outputs.size(); ++i) {
        if (!may_be_container(node, i)) watch(node.outputs[i]);
      }
    }
  }
  return probes;
}

Overflows find_overflows(const ModelGraph& graph, const Links& links, const Calibration& calibration) {
  std::map<std::string, std::string> large;
  for (const auto& [probe, statistics] : calibration.statistics) {
    if (probe.detail != Probe::Detail::magnitude || statistics.dtype != DType::f32) continue;
    const double magnitude = statistics.channels[0].high;
    if (magnitude * headroom > largest_value(DType::f16) && magnitude < least_mask)
      large[probe.value] = text("the value '{}' reaches {:.3g}", probe.value, magnitude);
  }
  // What is only moved may have no probe of its own.
  for (const ModelNode& node : graph.nodes) {
    const bool moves = only_moves(node) || is_any(node, {"Optional", "OptionalGetElement"});
    for (int i = 0; moves && i < moved_inputs(node); ++i) {
      const auto moved = large.find(node.inputs[i]);
      if (moved == large.end()) continue;
      for (const std::string& output : node.outputs) large.try_emplace(output, moved->second);
    }
  }
  const std::set<const ModelNode*> attention = attention_nodes(graph, links);
  Overflows overflows;
  for (const auto& [value, reason] : large) {
    if (const ModelNode* producer = links.producer(value)) overflows.try_emplace(producer, reason);
    for (const ModelNode* reader : links.readers(value)) {
      if (!takes_as_mask(*reader, value, links, attention)) overflows.try_emplace(reader, reason);
    }
  }
  return overflows;
}

void keep_wide(const Overflows& overflows, Quantized& result) {
  std::set<std::string> labels;
  for (const auto& entry : overflows) labels.insert(label_of(*entry.first));
  const std::vector<std::string> named = result.keep_float;
  for (const ModelNode& node : result.model.graph.nodes) {
    const auto label = std::make_shared<const std::string>(label_of(node));
    if (labels.erase(*label) > 0 && !opt::matches_any(named, label))
      result.keep_float.push_back(literal_pattern(*label));
  }
}

}  // namespace ingot::quant
