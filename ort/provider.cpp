#include "provider.h"

#include <fmt/core.h>

#include <algorithm>

#include "fingerprint.h"
#include "graph.h"
#include "ingot/quantize.h"
#include "ingot/saved_program.h"
#include "messages.h"
#include "partition.h"

namespace ingot::ort {
namespace {

using Names = std::vector<std::string>;

bool takes_table(Precision precision) { return precision == Precision::int8 || precision == Precision::fp8; }

bool has_symbol(const ValueInfo& info, const std::string& name) {
  return info.shape && std::ranges::find(*info.shape, name, &DeclaredDim::name) != info.shape->end();
}

/// Fixes those of the shapes that concern this subgraph.
void fix_shapes(const std::map<std::string, Extents>& shapes, const std::vector<ValueInfo>& inputs,
                Options& options) {
  for (const auto& [name, sizes] : shapes) {
    for (const ValueInfo& input : inputs) {
      if (input.name == name) options.input_shapes[name] = sizes;
      if (sizes.size() == 1 && has_symbol(input, name)) options.symbol_sizes[name] = sizes[0];
    }
  }
}

void warn_of_unused(const std::map<std::string, Extents>& shapes, const std::vector<ValueInfo>& inputs) {
  Options used;
  fix_shapes(shapes, inputs, used);
  for (const auto& [name, sizes] : shapes) {
    if (!used.input_shapes.contains(name) && !used.symbol_sizes.contains(name))
      report(LogLevel::warning, "shapes names '{}', which is neither an input nor the symbol of one", name);
  }
}

std::size_t place_of(const std::string& name, const Names& names) {
  const auto found = std::ranges::find(names, name);
  if (found == names.end())
    throw InternalError(fmt::format("a bug in Ingot: a fused node lacks the value '{}'", name));
  return found - names.begin();
}

Names names_of(const std::vector<const OrtValueInfo*>& values) {
  Names names;
  for (const OrtValueInfo* value : values) names.push_back(name_of(value));
  return names;
}

Names names_of(const std::vector<ValueInfo>& infos) {
  Names names;
  for (const ValueInfo& info : infos) names.push_back(info.name);
  return names;
}

void log_counters(const Program& program) {
  Names counts;
  for (const auto& [name, count] : program.stats()) counts.push_back(fmt::format("{}={}", name, count));
  report(LogLevel::info, "a subgraph on {} ends with {}", program.target(), listed(counts, " "));
}

}  // namespace

std::optional<Ranges> ranges_for(const Settings& settings) {
  if (settings.calibration_table.empty() || !takes_table(settings.options.precision)) return std::nullopt;
  return read_calibration_table(settings.calibration_table);
}

Provider::Provider(Settings settings, ContextSettings context, Overrides overrides, Gpus& gpus)
    : OrtEp{.ort_version_supported = api_version},
      settings_(std::move(settings)),
      context_(std::move(context)),
      overrides_(std::move(overrides)),
      gpus_(gpus),
      ranges_(ranges_for(settings_)) {
  for (const std::string& key : settings_.ignored)
    report(LogLevel::warning, "{} means nothing to Ingot, and is ignored", key);
  if (!settings_.calibration_table.empty() && !ranges_) {
    report(LogLevel::warning, "the calibration table is ignored, as the precision is {}",
           to_string(settings_.options.precision));
  }

  GetName = [](const OrtEp*) noexcept { return provider_name; };
  GetCapability = [](OrtEp* self, const OrtGraph* graph, OrtEpGraphSupportInfo* support) noexcept {
    return guarded([&] { static_cast<Provider*>(self)->claim(graph, support); });
  };
  Compile = [](OrtEp* self, const OrtGraph** graphs, const OrtNode** fused, std::size_t count,
               OrtNodeComputeInfo** results, OrtNode** context_nodes) noexcept {
    return guarded([&] {
      auto& provider = *static_cast<Provider*>(self);
      std::vector<std::unique_ptr<Subgraph>> subgraphs;
      for (std::size_t i = 0; i < count; ++i)
        subgraphs.push_back(provider.make_subgraph(graphs[i], fused[i]));
      for (std::size_t i = 0; i < count && provider.context_.is_enabled; ++i)
        context_nodes[i] = make_context_node(subgraphs[i]->program(), graphs[i], fused[i], provider.context_,
                                             provider.overrides_);
      for (std::size_t i = 0; i < count; ++i) results[i] = subgraphs[i].release();
    });
  };
  ReleaseNodeComputeInfos = [](OrtEp*, OrtNodeComputeInfo** infos, std::size_t count) noexcept {
    for (OrtNodeComputeInfo* info : std::span(infos, count)) {
      const std::unique_ptr<Subgraph> subgraph(static_cast<Subgraph*>(info));
      if (subgraph) log_counters(subgraph->program());
    }
  };
}

void Provider::claim(const OrtGraph* graph, OrtEpGraphSupportInfo* support) {
  const bool is_nested = get<const OrtNode*>(api->Graph_GetParentNode, graph) != nullptr;
  // ONNX Runtime writes no EPContext node into a nested graph, so that graph must stay whole.
  if (is_nested && context_.is_enabled) return;
  if (!is_nested) {
    model_inputs_.clear();
    for (const OrtValueInfo* value : get_list(api->Graph_GetNumInputs, api->Graph_GetInputs, graph))
      model_inputs_.push_back(describe(value));
    warn_of_unused(settings_.shapes, model_inputs_);
  }
  const auto reads_override = [&](const OrtNode* node) {
    return std::ranges::any_of(values_read(node),
                               [&](const OrtValueInfo* value) { return overrides_.replaces(value); });
  };
  std::size_t claimed = 0;
  for (const std::vector<const OrtNode*>& nodes : partition(graph, overrides_)) {
    claimed += nodes.size();
    // What was an input of a saved program stays one, even if it has since become a constant.
    const bool drops = settings_.drop_initializers && !is_own_context(nodes.front()) &&
                       std::ranges::none_of(nodes, reads_override);
    const OrtNodeFusionOptions fusion = {.ort_version_supported = api_version,
                                         .drop_constant_initializers = drops};
    check(ep_api->EpGraphSupportInfo_AddNodesToFuse(support, nodes.data(), nodes.size(), &fusion));
  }
  if (!is_nested) leaves_nodes_ = claimed < nodes_of(graph).size();
}

std::unique_ptr<Subgraph> Provider::make_subgraph(const OrtGraph* graph, const OrtNode* fused) {
  const OrtNode* first = nodes_of(graph).at(0);
  const bool is_saved = is_own_context(first);
  const Program program = is_saved ? load_context(graph, first, context_, settings_.options, overrides_)
                                   : compile_graph(graph, fused);
  const Names inputs = names_of(program.inputs());
  const Names outputs = names_of(program.outputs());
  // The values around a saved program may have been renamed since, but they keep their places.
  const Names outer_inputs = is_saved ? names_of(values_read(first)) : inputs;
  const Names outer_outputs = is_saved ? names_of(values_made(first)) : outputs;
  if (outer_inputs.size() != inputs.size() || outer_outputs.size() != outputs.size()) {
    throw ModelError(fmt::format(
        "an EPContext node has other inputs or outputs than its program, which takes {} and gives {}",
        listed(inputs), listed(outputs)));
  }
  const Names fused_inputs = names_of(values_read(fused));
  std::vector<std::size_t> input_places;
  std::set<std::string> inner;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    input_places.push_back(place_of(outer_inputs[i], fused_inputs));
    if (std::ranges::count(model_inputs_, outer_inputs[i], &ValueInfo::name) == 0) inner.insert(inputs[i]);
  }
  Names output_names;
  for (const std::string& name : names_of(values_made(fused)))
    output_names.push_back(outputs[place_of(name, outer_outputs)]);
  const Placement on_host = leaves_nodes_ ? Placement::shared_host : Placement::host;
  return std::make_unique<Subgraph>(
      std::make_unique<HintedProgram>(program, std::move(inner), settings_.options.device),
      overrides_on_gpu(graph, fused), std::move(input_places), output_names, gpus_,
      settings_.device_io ? Placement::device : on_host);
}

std::vector<Subgraph::Override> Provider::overrides_on_gpu(const OrtGraph* graph,
                                                           const OrtNode* fused) const {
  if (!settings_.device_io) return {};
  std::vector<Subgraph::Override> found;
  const Names inputs = names_of(values_read(fused));
  for (const auto& [name, value] : constants_read(graph)) {
    if (!overrides_.contains(name)) continue;
    const auto* own = get<const OrtValue*>(api->ValueInfo_GetInitializerValue, value);
    found.push_back({name, place_of(name, inputs), digest_of(gpus_.bytes_of(own))});
  }
  return found;
}

Program Provider::compile_graph(const OrtGraph* graph, const OrtNode* fused) {
  Model model = read_model(graph, nodes_of(graph), overrides_);
  // In the fused node's order, which an EPContext node will have.
  model.graph.inputs.clear();
  for (const OrtValueInfo* value : values_read(fused)) {
    if (!model.graph.initializers.contains(name_of(value))) model.graph.inputs.push_back(describe(value));
  }
  for (const auto& [name, value] : constants_read(graph)) {
    if (!overrides_.contains(name)) continue;
    if (std::ranges::count(model.graph.inputs, name, &ValueInfo::name) == 0) {
      throw UnsupportedError(fmt::format(
          "this ONNX Runtime does not pass on the session's '{}', which only a nested graph reads: use 1.30 "
          "or later",
          name));
    }
    report(LogLevel::info, "the session's own '{}' is read in each request", name);
  }
  for (const OrtValueInfo* value : values_made(fused))
    model.graph.outputs.push_back({name_of(value), describe(value).dtype});

  Options options = settings_.options;
  fix_shapes(settings_.shapes, model.graph.inputs, options);
  if (!options.dump.empty()) options.dump /= fmt::format("subgraph{}", compiled_++);
  return compile_model(std::move(model), std::move(options));
}

Program Provider::compile_model(Model model, Options options) const {
  if (ranges_) quantize_from_ranges(model, options, *ranges_);
  try {
    return settings_.cache_dir.empty() ? compile(std::move(model), options)
                                       : compile_cached(std::move(model), options);
  } catch (const InputError& error) {
    if (ranges_ || !takes_table(options.precision)) throw;
    throw OptionError(
        fmt::format("{}: give the option calibration_table, or a model from ingot.quantize", error.what()));
  }
}

Program Provider::compile_cached(Model model, const Options& options) const {
  const std::filesystem::path file =
      settings_.cache_dir / (fingerprint(serialize({model, options})) + ".ingot");
  if (!settings_.force_recompile && std::filesystem::exists(file)) {
    try {
      report(LogLevel::info, "loading '{}'", file.string());
      return load(file);
    } catch (const ModelError& error) {
      report(LogLevel::warning, "compiling again: {}", error.what());
    }
  }
  const Program program = compile(std::move(model), options);
  try {
    program.save(file);
  } catch (const FileError& error) {
    report(LogLevel::warning, "the program is not cached: {}", error.what());
  }
  return program;
}

}  // namespace ingot::ort
