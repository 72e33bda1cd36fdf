#include "api/reading.h"
#include "api/targets.h"
#include "base/files.h"
#include "base/log.h"
#include "model/graph_order.h"
#include "model/onnx_file.h"
#include "opt/rewrite.h"
#include "quant/quantizer.h"
#include "runtime/program_impl.h"
#include "runtime/saved_program.h"
#include "tensor/spool.h"

namespace ingot {
namespace {

void report_missing_fp8(const Program::Impl& program) {
  const Target& target = *program.engine.target;
  if (program.engine.options.precision == Precision::fp8 &&
      !target.goals().value_or(OptimizeGoals()).fp8_products) {
    log_at(LogLevel::warning, "{} has no fp8 arithmetic, so the same values are computed in a wider type",
           target.description());
  }
}

/// Removes the patterns that match a node of the graph, or of one nested in it.
void erase_matched(std::vector<std::string>& patterns, const ModelGraph& graph) {
  for (const ModelNode& node : graph.nodes) {
    if (patterns.empty()) return;
    const auto label = std::make_shared<const std::string>(label_of(node));
    std::erase_if(patterns,
                  [&](const std::string& pattern) { return opt::matches_any({&pattern, 1}, label); });
    for (const ModelGraph* nested : nested_graphs(node)) erase_matched(patterns, *nested);
  }
}

void report_idle_patterns(const Model& model, std::vector<std::string> patterns) {
  erase_matched(patterns, model.graph);
  for (const std::string& pattern : patterns)
    log_at(LogLevel::warning, "the keep_float pattern '{}' matches no node", pattern);
}

/// The CPU's kernels keep weights in layouts of their own. The model's are read again only for a new plan.
std::shared_ptr<Program::Impl> make_program(Model model, const Options& options) {
  if (resolved_target(options.target) == "cpu") {
    Spool spool;
    for (auto& [name, tensor] : model.graph.initializers) spool.take(tensor);
  }
  auto impl = std::make_shared<Program::Impl>(std::move(model), options, open_target);
  report_missing_fp8(*impl);
  return impl;
}

runtime::SavedProgram read_saved(const std::filesystem::path& path) {
  InputFile file(path);
  const std::span<const std::byte> bytes = file.map();
  return runtime::decode({reinterpret_cast<const char*>(bytes.data()), bytes.size()}, text("'{}'", path));
}

}  // namespace

Model read_onnx_for(const std::filesystem::path& file, const std::string& target) {
  Spool spool;
  return read_onnx(file, resolved_target(target) == "cpu" ? &spool : nullptr);
}

Program compile(Model model, const Options& options) {
  report_idle_patterns(model, options.keep_float);
  Options settled = options;
  quant::apply_quantization(model, settled, open_target);
  auto impl = make_program(std::move(model), settled);
  impl->prepare_likely_plan();
  return Program(std::move(impl));
}

Quantized quantize(Model model, const Options& options) {
  return quant::quantize(std::move(model), options, open_target);
}

Program compile(const std::filesystem::path& onnx_file, const Options& options) {
  return compile(read_onnx_for(onnx_file, options.target), options);
}

Program restore(runtime::SavedProgram saved, const std::optional<std::string>& target,
                std::optional<int> device) {
  saved.options.target = target.value_or(saved.options.target);
  saved.options.device = device.value_or(saved.options.device);
  auto impl = make_program(std::move(saved.model), saved.options);
  impl->engine.target->preload(saved.cache);
  impl->ranges.restore(saved.cache);
  impl->prepare_likely_plan();
  const runtime::ThreadCount threads(saved.options.threads);
  for (const runtime::SavedPlan& plan : saved.plans) impl->plans.prepare(plan.signature, plan.observed);
  return Program(std::move(impl));
}

Program load(const std::filesystem::path& file, const std::optional<std::string>& target,
             std::optional<int> device) {
  return restore(read_saved(file), target, device);
}

Program deserialize(std::string_view bytes, const std::optional<std::string>& target,
                    std::optional<int> device) {
  return restore(runtime::decode(bytes, "the data"), target, device);
}

}  // namespace ingot
