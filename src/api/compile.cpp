#include <utility>

#include "api/targets.h"
#include "base/files.h"
#include "base/log.h"
#include "base/option_table.h"
#include "ingot/inspect.h"
#include "model/graph_order.h"
#include "model/onnx_file.h"
#include "opt/rewrite.h"
#include "quant/embeddings.h"
#include "quant/quantizer.h"
#include "runtime/program_impl.h"
#include "runtime/saved_program.h"
#include "weights/spool.h"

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

/// Whether the layers are quantized, and the other work is in float16.
bool has_half_beside_codes(const Options& options) {
  if (options.precision != Precision::int4 && options.precision != Precision::int8 &&
      options.precision != Precision::fp8)
    return false;
  Counters counters;
  return open_target(checked(options), counters)->goals().value_or(OptimizeGoals()).beside_eight_bits ==
         DType::f16;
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

/// Kernels keep weights in layouts of their own. The model's are read again only for a new plan.
Spool spool_for(const std::string& target) {
  return Spool(resolved_target(target) == "cpu" ? 0 : Spool::small_model_bytes);
}

std::shared_ptr<Program::Impl> make_program(Model model, const Options& options) {
  {
    Spool spool = spool_for(options.target);
    for (auto& [name, tensor] : model.graph.initializers) spool.take(tensor);
  }
  auto impl = std::make_shared<Program::Impl>(std::move(model), options, open_target);
  report_missing_fp8(*impl);
  return impl;
}

SavedProgram moved_to(SavedProgram saved, const std::optional<std::string>& target,
                      std::optional<int> device) {
  saved.options.target = target.value_or(saved.options.target);
  saved.options.device = device.value_or(saved.options.device);
  return saved;
}

}  // namespace

Model read_onnx_for(const std::filesystem::path& file, const std::string& target) {
  Spool spool = spool_for(target);
  return read_onnx(file, &spool);
}

Program compile(Model model, const Options& options) {
  report_idle_patterns(model, options.keep_float);
  Options settled = options;
  settled.state = state_of(model, options);
  quant::apply_quantization(model, settled, open_target);
  if (has_half_beside_codes(settled)) quant::round_embeddings(model, settled);
  auto impl = make_program(std::move(model), settled);
  impl->prepare_likely_plan();
  return Program(std::move(impl));
}

Quantized quantize(Model model, const Options& options) {
  Options settled = options;
  settled.state = state_of(model, options);
  return quant::quantize(std::move(model), settled, open_target);
}

Program compile(const std::filesystem::path& onnx_file, const Options& options) {
  return compile(read_onnx_for(onnx_file, options.target), options);
}

bool is_saved_program(const std::filesystem::path& file) {
  const InputFile input(file);
  std::string start(std::min<std::size_t>(input.size(), runtime::saved_magic.size()), '\0');
  input.read(0, std::as_writable_bytes(std::span(start)));
  return start == runtime::saved_magic;
}

SavedProgram read_saved_program(const std::filesystem::path& file) {
  InputFile input(file);
  const std::span<const std::byte> bytes = input.map();
  Spool spool(Spool::small_model_bytes);
  return runtime::decode({reinterpret_cast<const char*>(bytes.data()), bytes.size()}, text("'{}'", file),
                         &input, &spool);
}

SavedProgram parse_saved_program(std::string_view bytes) {
  Spool spool(Spool::small_model_bytes);
  return runtime::decode(bytes, "the data", nullptr, &spool);
}

SavedProgram contents_of(const Program& program) {
  return runtime::decode(program.serialize(), "the program");
}

Program load(SavedProgram saved) {
  const auto compiled = saved.compiled ? saved.compiled : std::make_shared<const SavedProgram::Compiled>();
  auto impl = make_program(std::move(saved.model), saved.options);
  impl->engine.target->preload(compiled->cache);
  impl->ranges.restore(compiled->cache);
  for (const auto& entry : compiled->cache) {
    if (entry.first.starts_with(runtime::weight_notes_prefix)) impl->weight_notes.insert(entry);
  }
  impl->prepare_likely_plan();
  const runtime::ThreadCount threads(saved.options.threads);
  for (const runtime::SavedPlan& plan : compiled->plans) impl->plans.prepare(plan.signature, plan.observed);
  return Program(std::move(impl));
}

Program load(const std::filesystem::path& file, const std::optional<std::string>& target,
             std::optional<int> device) {
  return load(moved_to(read_saved_program(file), target, device));
}

Program deserialize(std::string_view bytes, const std::optional<std::string>& target,
                    std::optional<int> device) {
  return load(moved_to(parse_saved_program(bytes), target, device));
}

}  // namespace ingot
