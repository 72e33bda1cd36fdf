// The steps of post-training quantization: fold constants into the weights, find the layers, calibrate the
// precision's Scheme, and apply it to every layer or to as many as the error budget allows. It goes from
// Model to Model, ahead of lowering, so the result can be written as ONNX and compiles like a model that
// arrived quantized.
#include "quant/quantizer.h"

#include <algorithm>
#include <bit>

#include "base/check.h"
#include "base/log.h"
#include "quant/bodies/body.h"
#include "quant/folding.h"
#include "quant/scheme.h"
#include "runtime/program_impl.h"

namespace ingot::quant {
namespace {

const Quantization& settings_of(const Options& options) {
  static const Quantization none;
  return options.quantization ? *options.quantization : none;
}

bool has_eight_bits(Precision precision) {
  return precision == Precision::int8 || precision == Precision::fp8;
}

void check_settings(const Quantization& settings) {
  // These are the sizes that other runtimes' MatMulNBits takes.
  if (settings.group_size < 16 || settings.group_size > 256 ||
      !std::has_single_bit<std::uint64_t>(settings.group_size))
    fail<OptionError>("group_size is {}, but must be 16, 32, 64, 128 or 256", settings.group_size);
  if (settings.max_error && !(*settings.max_error >= 0))
    fail<OptionError>("max_error is {}, but must be 0 or more", *settings.max_error);
  if (settings.max_error && !settings.next_sample)
    fail<OptionError>("max_error needs calibration samples to measure on");
  if (settings.metric && !settings.max_error)
    fail<OptionError>("metric measures the error for max_error, which is not given");
}

/// Turns the state that a model has as initializers into inputs, so that no step takes it for weights.
class FirstValues {
 public:
  FirstValues(Model& model, const Options& options) : inputs_(model.graph.inputs) {
    model = runtime::with_state_inputs_last(std::move(model), options);
    for (const auto& [input, output] : options.state) values_.insert(model.graph.initializers.extract(input));
  }

  void add_to(Model& model) const { model.graph.initializers.insert(values_.begin(), values_.end()); }
  void restore(Model& model) const {
    add_to(model);
    model.graph.inputs = inputs_;
  }

 private:
  std::vector<ValueInfo> inputs_;
  std::map<std::string, Tensor> values_;
};

Job make_job(const Model& model, const FirstValues& first_values, const Options& options,
             const runtime::OpenTarget& open) {
  Job job = {options, settings_of(options), [&open, &first_values](Model source, const Options& chosen) {
               if (!chosen.state.empty()) first_values.add_to(source);
               return Program(std::make_shared<Program::Impl>(std::move(source), chosen, open));
             }};
  job.options.quantization = nullptr;
  job.options.tune = Tune::none;
  // The programs that are compared must draw the same random numbers.
  job.options.seed = options.seed.value_or(0);
  job.options.batch_buckets.clear();
  job.options.dump.clear();
  job.options.allow_rewrite = nullptr;
  // This also checks the options against the model, before any sample is consumed.
  const Program::Impl program(model, job.options, open);
  job.has_fp8_attention = program.engine.target->goals().value_or(OptimizeGoals()).fp8_attention;
  job.has_budget = job.settings.max_error.has_value();
  job.device = program.engine.device;
  if (program.engine.is_offline()) {
    job.options.target = "cpu";
    job.options.device = 0;
    job.options.kernels.clear();
  }
  job.exposed = exposed_values(model.graph, options);
  return job;
}

/// Whether convolutions hold most of the weights, so that rounding the projections alone would gain little.
bool is_convolutional(const ModelGraph& graph) {
  std::int64_t balance = 0;
  for (const auto& [name, tensor] : graph.initializers) balance -= tensor.elements();
  for (const ModelNode& node : graph.nodes) {
    const Tensor* weights = is_any(node, {"Conv"}) ? float_constant(graph, input_of(node, 1)) : nullptr;
    if (weights != nullptr) balance += 2 * weights->elements();
  }
  return balance > 0;
}

/// Projections can be rounded to 4 bits or to fp8 without samples, unless the model's maker has chosen which.
bool has_work(const Model& model, const Options& options) {
  const bool needs_none = options.precision == Precision::int4 ||
                          (options.precision == Precision::fp8 && !is_convolutional(model.graph));
  return settings_of(options).next_sample || (needs_none && !has_quantized_operators(model.graph));
}

MakeScheme scheme_for(const Options& options) {
  if (!has_eight_bits(options.precision)) return four_bit_scheme;
  return settings_of(options).next_sample ? eight_bit_scheme : row_scaled_scheme;
}

bool has_candidates(const Model& model, const Job& job) {
  return !unexempted(find_layers(model.graph, Links(model.graph, {}), job)).empty() ||
         std::ranges::any_of(bodies_with_layers(model.graph),
                             [&](const Body& body) { return has_candidates(as_model(body, model), job); });
}

/// Throws unless the model arrived quantized, or has no layer that samples would change.
void require_no_need_of_samples(const Model& model, const Options& options) {
  if (has_eight_bits(options.precision) && !has_quantized_operators(model.graph) &&
      has_candidates(model, {options, settings_of(options)}))
    fail<InputError>("{} needs calibration samples, as the model is not already quantized",
                     options.precision);
}

/// Warns if 4 or 8 bits were asked for, and the result has no layer in any.
void report_if_idle(const Model& model, const Options& options, const std::vector<LayerReport>& layers = {}) {
  const bool quantizes = has_eight_bits(options.precision) || options.precision == Precision::int4;
  if (!quantizes || has_quantized_operators(model.graph)) return;
  log_at(LogLevel::warning, "the precision {} changes no layer: {}", options.precision,
         layers.empty()
             ? "the model has no Conv, Gemm or MatMul that it suits, and that keep_float leaves to it"
             : text("the first, '{}', stays in float because {}", layers[0].name, layers[0].reason));
}

}  // namespace

Quantized quantize(Model model, const Options& options, const runtime::OpenTarget& open) {
  if (!has_eight_bits(options.precision) && options.precision != Precision::fp16 &&
      options.precision != Precision::int4)
    fail<OptionError>("precision is '{}', but calibration is for int4, int8, fp8 and fp16",
                      options.precision);
  check_settings(settings_of(options));
  if (!has_work(model, options)) {
    require_no_need_of_samples(model, options);
    report_if_idle(model, options);
    return {.model = std::move(model), .keep_float = options.keep_float};
  }
  const FirstValues first_values(model, options);
  const Job job = make_job(model, first_values, options, open);
  const runtime::ThreadCount threads(options.threads);
  const bool is_half = options.precision == Precision::fp16;
  if (!is_half) fold_weights(model, job);
  const Links links(model.graph, job.exposed);
  const auto scheme = is_half ? half_scheme(model, links, find_layers(model.graph, links, job), job)
                              : nested_scheme(model, links, job, scheme_for(options));
  const std::vector<int> all = scheme->candidates();
  Quantized result =
      job.settings.max_error ? fit_budget(model, *scheme, job) : scheme->apply({all.begin(), all.end()});
  first_values.restore(result.model);
  report_if_idle(result.model, options, result.report);
  return result;
}

void apply_quantization(Model& model, Options& options, const runtime::OpenTarget& open) {
  check_settings(settings_of(options));
  if (has_work(model, options)) {
    Quantized result = quantize(std::move(model), options, open);
    model = std::move(result.model);
    options.keep_float = std::move(result.keep_float);
  } else {
    require_no_need_of_samples(model, options);
    report_if_idle(model, options);
  }
  options.quantization = nullptr;
}

}  // namespace ingot::quant

namespace ingot {

std::string literal_pattern(const std::string& name) {
  std::string pattern;
  for (const char letter : name) {
    if (std::string_view("*?[\\").find(letter) != std::string_view::npos) pattern += '\\';
    pattern += letter;
  }
  return pattern;
}

}  // namespace ingot
