// What a Program saves: its model, less all that no plan can need. Any plan, that is, for any sizes, target
// or widening, so a weight never loses a bit that could show in a result.
#include <algorithm>
#include <cstdint>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "base/draft.h"
#include "quant/links.h"
#include "runtime/program_impl.h"
#include "runtime/saved_program.h"
#include "weights/spool.h"

namespace ingot {
namespace {

/// Adds what defines `value` to `part`. Returns false unless it is a constant, at most retyped.
bool copy_constant(const std::string& value, const ModelGraph& graph, const quant::Links& links,
                   const Options& options, ModelGraph& part, int depth = 0) {
  constexpr int longest_chain = 4;
  if (options.state.contains(value)) return false;
  if (const auto found = graph.initializers.find(value); found != graph.initializers.end()) {
    part.initializers.insert(*found);
    return true;
  }
  const ModelNode* node = links.producer(value);
  if (node == nullptr || depth > longest_chain || !quant::is_any(*node, {"Constant", "Identity", "Cast"}))
    return false;
  if (!node->inputs.empty() && !copy_constant(node->inputs[0], graph, links, options, part, depth + 1))
    return false;
  part.nodes.push_back(*node);
  return true;
}

/// Training for quantization leaves float weights, each behind a QuantizeLinear. Their codes take their
/// place.
void fold_quantized_weights(Model& model, const Options& options, const quant::Names& wanted,
                            CacheEntries& notes) {
  constexpr std::int64_t fewest_elements = 256;
  const quant::Links links(model.graph, wanted);
  Spool spool;
  for (ModelNode& node : model.graph.nodes) {
    if (!quant::is_any(node, {"QuantizeLinear"}) || node.outputs.size() != 1) continue;
    const Tensor* weights = quant::float_constant(model.graph, quant::input_of(node, 0));
    if (weights == nullptr || weights->elements() < fewest_elements || !links.only_reader(node.inputs[0]))
      continue;
    Model part = {.opsets = model.opsets, .source = model.source};
    const auto is_copied = [&](const std::string& input) {
      return input.empty() || copy_constant(input, model.graph, links, options, part.graph);
    };
    if (!std::ranges::all_of(node.inputs, is_copied)) continue;
    for (const auto& [name, tensor] : part.graph.initializers) {
      if (name != node.inputs[0]) notes[std::string(runtime::frozen_prefix) + name] = node.inputs[0];
    }
    part.graph.nodes.push_back(node);
    part.graph.outputs.push_back({.name = node.outputs[0]});
    Tensor codes = std::get<Tensor>(compile(std::move(part), {.target = "ref"}).run({}).at(0).second);
    spool.take(codes);
    model.graph.initializers[node.inputs[0]] = std::move(codes);
    node = {
        .name = label_of(node), .op_type = "Identity", .inputs = {node.inputs[0]}, .outputs = node.outputs};
  }
}

SavedProgram needed_contents(Program::Impl& program) {
  const auto compiled = std::make_shared<SavedProgram::Compiled>();
  for (const auto& plan : program.plans.plans()) compiled->plans.push_back({plan->signature, plan->observed});
  {
    const std::lock_guard lock(program.engine.compiling);
    compiled->cache = program.engine.target->cache_entries();
  }
  program.ranges.save(compiled->cache);
  SavedProgram saved = {*program.plans.model(), program.engine.options, compiled};

  ModelGraph& graph = saved.model.graph;
  std::set<std::string> names(saved.options.outputs.begin(), saved.options.outputs.end());
  if (names.empty()) {
    for (const ValueInfo& output : graph.outputs) names.insert(output.name);
  }
  for (const auto& [input, output] : saved.options.state) names.insert({input, output});
  std::erase_if(graph.outputs, [&](const ValueInfo& output) { return !names.contains(output.name); });
  const quant::Names wanted(names.begin(), names.end());
  const std::map<std::string, Tensor> all = graph.initializers;
  quant::prune(graph, wanted);
  fold_quantized_weights(saved.model, saved.options, wanted, compiled->cache);
  quant::prune(graph, wanted);
  for (const auto& [name, tensor] : all) {
    if (!graph.initializers.contains(name)) compiled->cache[std::string(runtime::unused_prefix) + name] = "";
  }
  compiled->cache.insert(program.weight_notes.begin(), program.weight_notes.end());
  return saved;
}

}  // namespace

void Program::save(const std::filesystem::path& file) const {
  const runtime::ThreadCount threads(impl_->engine.options.threads);
  const SavedProgram saved = needed_contents(*impl_);
  write_streamed(file, [&](const ByteSink& write) { runtime::encode(saved, write); });
}

std::string Program::serialize() const {
  const runtime::ThreadCount threads(impl_->engine.options.threads);
  return ingot::serialize(needed_contents(*impl_));
}

}  // namespace ingot
