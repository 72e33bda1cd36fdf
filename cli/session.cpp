#include "session.h"

#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <utility>

#include "ingot/error.h"
#include "ingot/files.h"
#include "ingot/inspect.h"
#include "ingot/log.h"
#include "ingot/quantize.h"
#include "inputs.h"
#include "output.h"
#include "samples.h"
#include "sources/foreign.h"

namespace ingot::cli {
namespace {

/// With the state, as optional inputs. They keep the model's order, by which test data is numbered.
std::vector<ValueInfo> inputs_and_state(const Model& model, const Options& options) {
  std::vector<ValueInfo> inputs = inputs_of(model, options);
  for (const ValueInfo& state : state_inputs_of(model, options))
    inputs.emplace_back(state).is_optional = true;
  std::ranges::stable_sort(inputs, {}, [&](const ValueInfo& input) {
    return std::ranges::find(model.graph.inputs, input.name, &ValueInfo::name);
  });
  return inputs;
}

/// A symbol that compiling has fixed can take no other size, and one that it has not must exist.
void check_symbols(const Options& requested, const Session& session) {
  for (const auto& [name, size] : requested.symbol_sizes) {
    const auto& settled = session.options.symbol_sizes;
    if (settled.contains(name) && settled.at(name) != size)
      throw OptionError(fmt::format("{} is given as {}, but the program was compiled for {}", name, size,
                                    settled.at(name)));
    const auto has_symbol = [symbol = name](const ValueInfo& input) {
      return input.shape && std::ranges::count(*input.shape, symbol, &DeclaredDim::name) > 0;
    };
    if (!settled.contains(name) && std::ranges::none_of(session.inputs, has_symbol))
      throw OptionError(fmt::format("'{}' is neither an input of the program nor a free size of one", name));
  }
}

Source read_saved(const Arguments& arguments) {
  if (!arguments.compile_flags.empty()) {
    throw OptionError(fmt::format("'{}' is a saved program, which keeps its own options: leave out {}",
                                  arguments.model, joined(arguments.compile_flags)));
  }
  SavedProgram saved = read_saved_program(arguments.model);
  saved.options.target = chosen_target(arguments).value_or(saved.options.target);
  saved.options.device = chosen_device(arguments, saved.options.device);
  if (arguments.options.seed) saved.options.seed = arguments.options.seed;
  UsedFiles files(arguments, saved.model);
  return {std::move(saved.model), saved.options, std::move(files), saved.compiled};
}

/// Whether the result would reach anything but a clock, or a comparison on generated inputs.
bool is_for_real_use(const Arguments& arguments, Purpose purpose) {
  return purpose == Purpose::results && (!arguments.program_file.empty() || !arguments.export_file.empty() ||
                                         !input_settings(arguments).empty());
}

bool has_eight_bits(const Options& options) {
  return options.precision == Precision::int8 || options.precision == Precision::fp8;
}

/// Refuses 8 bits without samples, unless the model needs none, before anything is written.
Quantized quantize_or_advise(Model model, const Options& options) try {
  return quantize(std::move(model), options);
} catch (const InputError& error) {
  if (options.quantization->next_sample || !has_eight_bits(options)) throw;
  throw InputError(
      fmt::format("{}: give --calibration. Without it, --{} can only be timed, or run on generated inputs",
                  error.what(), to_string(options.precision)));
}

std::function<std::optional<Inputs>()> samples_for(const Source& source, const Arguments& arguments,
                                                   Purpose purpose) {
  // Samples have the model's own types: --io-type is for the compiled program.
  Options options = source.options;
  options.io_types.clear();
  const std::vector<ValueInfo> inputs = inputs_and_state(source.model, options);
  if (!arguments.calibration.empty()) return read_samples(arguments.calibration, inputs);
  if (!has_eight_bits(options) || has_quantized_operators(source.model.graph)) return {};
  if (arguments.given.contains("precision") || is_for_real_use(arguments, purpose)) return {};
  if (is_logged(LogLevel::warning)) {
    write_log(
        LogLevel::warning,
        fmt::format(
            "--{} calibrates on one request, which serves for timing but not for accuracy: see --calibration",
            to_string(options.precision)));
  }
  return [sample = std::optional(make_inputs(inputs, arguments, options))]() mutable {
    return std::exchange(sample, std::nullopt);
  };
}

Json describe(const LayerReport& layer) {
  return Json::Fields{{"name", layer.name},
                      {"op_type", layer.op_type},
                      {"precision", layer.precision},
                      {"reason", layer.reason},
                      {"error", layer.error}};
}

}  // namespace

Source read_source(const Arguments& arguments) {
  if (arguments.driver.is_tensorflow)
    throw UnsupportedError(
        fmt::format("TensorFlow models are not supported: convert '{}' with tf2onnx", arguments.model));
  const ModelFile file(arguments.model);
  const Progress progress("reading");
  if (file.path() == arguments.model && is_saved_program(arguments.model)) return read_saved(arguments);
  Model model = read_onnx_for(file.path(), chosen_target(arguments).value_or("auto"));
  if (file.path() != arguments.model) {
    model.source = arguments.model;
    model.data_files.push_back(file.path());
  }
  UsedFiles files(arguments, model);
  Options options = options_for(arguments, model.graph.inputs);
  options.state = state_of(model, options);
  return {std::move(model), options, std::move(files)};
}

void calibrate(Source& source, const Arguments& arguments, Purpose purpose) {
  if (source.compiled) return;
  Quantization settings = {.next_sample = samples_for(source, arguments, purpose),
                           .max_error = arguments.max_error};
  const bool is_float_model = has_eight_bits(source.options) && !has_quantized_operators(source.model.graph);
  if (!settings.next_sample && !settings.max_error && source.options.precision != Precision::int4 &&
      !is_float_model)
    return;
  Progress progress("calibrating");
  settings.progress = [&](std::string_view stage, std::int64_t done) {
    progress.set(fmt::format("{}: {}", stage, done));
  };
  Options options = source.options;
  options.io_types.clear();
  options.quantization = std::make_shared<const Quantization>(std::move(settings));
  Quantized result = quantize_or_advise(std::move(source.model), options);
  source.model = std::move(result.model);
  source.options.keep_float = std::move(result.keep_float);
  source.layers = std::move(result.report);
  print(
      "{} of {} layers are in {}{}",
      std::ranges::count(source.layers, to_string(options.precision), &LayerReport::precision),
      source.layers.size(), to_string(options.precision),
      result.error ? fmt::format(", with an error of {:.2e} on the samples kept aside", *result.error) : "");
}

Session compile_source(Source source, const Arguments& arguments) {
  const Options& options = source.options;
  const std::string device = describe_target(options.target, options.device);
  std::vector<ValueInfo> inputs = inputs_and_state(source.model, options);
  const auto start = std::chrono::steady_clock::now();
  const Progress progress("compiling");
  const Program program = source.compiled
                              ? load(SavedProgram{std::move(source.model), options, source.compiled})
                              : compile(std::move(source.model), options);
  const double seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  print("{} {} for {} ({}) in {}: {:.2f} s", source.compiled ? "loaded" : "compiled", arguments.model,
        program.target(), device, to_string(options.precision), seconds);
  return {program, options, std::move(source.files), std::move(source.layers),
          device,  seconds, std::move(inputs)};
}

Session open_session(const Arguments& arguments, Purpose purpose) {
  Source source = read_source(arguments);
  calibrate(source, arguments, purpose);
  return compile_source(std::move(source), arguments);
}

Inputs make_request(const Session& session, const Arguments& arguments) {
  Options requested = options_for(arguments, session.inputs);
  requested.state = session.options.state;
  check_symbols(requested, session);
  return make_inputs(session.inputs, arguments, requested);
}

State take_state(const Program& program, const Options& options, Inputs& request) {
  std::map<std::string, Tensor> first_values;
  for (const auto& [name, output] : options.state) {
    if (const auto entry = request.extract(name)) first_values[name] = std::get<Tensor>(entry.mapped());
  }
  return program.new_state(first_values);
}

Json::Fields describe(const Session& session, const Arguments& arguments) {
  Json::List layers;
  for (const LayerReport& layer : session.layers) layers.push_back(describe(layer));
  return {{"model", arguments.model},
          {"target", session.program.target()},
          {"device", session.device},
          {"precision", to_string(session.options.precision)},
          {"compile_seconds", session.compile_seconds},
          {"layers", layers}};
}

Json::Fields describe(const std::string& name, const Tensor& tensor) {
  return {{"name", name}, {"dtype", to_string(tensor.dtype())}, {"shape", tensor.shape()}};
}

NamedTensors flatten(const Outputs& outputs) {
  NamedTensors tensors;
  for (const auto& [name, datum] : outputs) {
    if (const auto* tensor = std::get_if<Tensor>(&datum)) tensors.emplace_back(name, *tensor);
    if (const auto* items = std::get_if<std::vector<Tensor>>(&datum)) {
      for (std::size_t i = 0; i < items->size(); ++i)
        tensors.emplace_back(fmt::format("{}[{}]", name, i), (*items)[i]);
    }
  }
  return tensors;
}

}  // namespace ingot::cli
