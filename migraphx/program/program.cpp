#include "program/program.h"

#include <algorithm>
#include <utility>

#include "data/text.h"
#include "ingot/log.h"
#include "ingot/model_node.h"
#include "ingot/quantize.h"
#include "modules/printing.h"
#include "program/files.h"

namespace ingot::mgx {
namespace {

/// For `keep_float`: the nodes for which being of one of these types is `is_listed`.
Names patterns_for(const Model& model, const std::set<std::string>& op_types, bool is_listed) {
  Names patterns;
  for (const ModelNode& node : model.graph.nodes) {
    if (op_types.contains(node.op_type) != is_listed) continue;
    std::string& pattern = patterns.emplace_back();
    for (const char letter : label_of(node))
      pattern += std::string_view("*?[\\").find(letter) != std::string_view::npos ? std::string{'\\', letter}
                                                                                  : std::string(1, letter);
  }
  return patterns;
}

/// Empty unless the sample holds float scalars under the names of the model's inner values, and lacks an
/// input.
std::map<std::string, double> table_in(const Arguments& sample, const Model& model,
                                       const Parameters& parameters) {
  std::map<std::string, double> table;
  for (const auto& [name, tensor] : sample) {
    const Shape* parameter = find_shape(parameters, name);
    if (tensor.dtype() == DType::f32 && shape_of(tensor).is_rankless() &&
        (parameter == nullptr || !parameter->is_rankless()))
      table[name] = tensor.to_host().to_doubles()[0];
  }
  const auto is_supplied = [&](const auto& each) {
    return sample.contains(each.first) && !table.contains(each.first);
  };
  const auto is_ranged = [&](const ModelNode& node) {
    return !node.inputs.empty() && table.contains(node.inputs[0]);
  };
  if (std::ranges::all_of(parameters, is_supplied) || std::ranges::none_of(model.graph.nodes, is_ranged))
    table.clear();
  return table;
}

}  // namespace

Model Program::uncompiled(const char* action) const {
  if (executable) fail<OptionError>("{} needs a program that is not yet compiled", action);
  return to_model(main);
}

const Executable& Program::compiled() const {
  if (!executable) fail<OptionError>("the program must be compiled before it can run");
  return *executable;
}

std::shared_ptr<const Executable> Program::make_executable(const Target& target,
                                                           const CompileOptions& options) const {
  Model model = uncompiled("compile");
  Description description = {main.parameters(), target.name};
  if (!options.offload_copy && target.name == "gpu") description.buffer_names = output_parameters(model);
  const Options settings = {.target = target.backend,
                            .device = target.ordinal,
                            .precision = precision,
                            .keep_float = keep_float,
                            .tune = options.tune};
  const ingot::Program made = ingot::compile(described(model, description), settings);
  return std::make_shared<const Executable>(made, std::move(model), settings, target, std::move(description));
}

void Program::become(std::shared_ptr<const Executable> made) {
  executable = std::move(made);
  main.seal();
}

Parameters Program::parameters() const {
  Parameters all = main.parameters();
  if (executable) all.insert(all.end(), executable->buffers().begin(), executable->buffers().end());
  return all;
}

std::vector<Shape> Program::output_shapes() const {
  std::vector<Shape> shapes;
  if (executable || main.source()) {
    for (const Output& output :
         executable ? executable->outputs() : infer_outputs(to_model(main), main.parameters()))
      shapes.push_back(output.shape);
    return shapes;
  }
  for (const InstructionRef& result : main.results())
    shapes.insert(shapes.end(), result->shapes.begin(),
                  result->is_tuple() ? result->shapes.end() : result->shapes.begin() + 1);
  return shapes;
}

std::string Program::text() const { return to_text(main, executable ? executable->buffers() : Parameters()); }

std::vector<Tensor> Program::trace(const Arguments& arguments, const Observer& observe) const {
  const Executable& running = compiled();
  // Emitting again gives the same names.
  const std::vector<Names> values = emit_module(main).values;
  std::vector<std::pair<std::size_t, std::size_t>> observed;
  Names wanted;
  std::map<std::string, std::size_t> places;
  for (std::size_t i = 0; i < values.size(); ++i) {
    const Instruction& each = *main.body()[i];
    if (each.op.name.starts_with('@') || each.is_tuple() || values[i][0].empty()) continue;
    const auto [place, is_new] = places.emplace(values[i][0], wanted.size());
    if (is_new) wanted.push_back(values[i][0]);
    observed.emplace_back(i, place->second);
  }
  const std::vector<Tensor> results = running.values(wanted, arguments);
  for (const auto& [position, place] : observed) {
    if (results[place].defined()) observe(position, *main.body()[position], results[place]);
  }
  return running.run(arguments);
}

void Program::halve(Precision half, const std::set<std::string>& names) {
  const Model model = uncompiled(half == Precision::fp16 ? "quantize_fp16" : "quantize_bf16");
  // What is left in float already takes the target's fastest type.
  if (precision == Precision::int8 || precision == Precision::fp8) return;
  keep_float = names.contains("all") ? Names() : patterns_for(model, onnx_operators_of(names), false);
  precision = half;
}

Names Program::layers_other_than(const std::set<std::string>& names) const {
  std::set<std::string> others = {"convolution", "dot"};
  for (const std::string& name : names) {
    if (others.erase(name) == 0)
      fail<OptionError>("ins_names has '{}', but may hold only 'dot' and 'convolution'", name);
  }
  return patterns_for(uncompiled("quantizing"), onnx_operators_of(others), true);
}

void Program::adopt(Model quantized, Precision narrow, Names kept) {
  uncompiled("quantizing");
  main = Module(std::move(quantized), main.parameters());
  precision = narrow;
  keep_float = std::move(kept);
}

void Program::quantize(Precision narrow, const Target& target, const std::vector<Arguments>& samples,
                       const std::set<std::string>& names) {
  Model model = uncompiled("quantizing");
  Options options = {.target = target.backend,
                     .device = target.ordinal,
                     .precision = narrow,
                     .keep_float = layers_other_than(names)};
  if (samples.empty()) {
    return write_log(LogLevel::warning,
                     fmt::format("quantize_{} has no calibration data, so the program is left as it was",
                                 to_string(narrow)));
  }
  if (const auto table = table_in(samples[0], model, main.parameters());
      samples.size() == 1 && !table.empty()) {
    quantize_from_ranges(model, options, table);
    return adopt(std::move(model), narrow, options.keep_float);
  }
  const std::vector<ValueInfo> declared = model.graph.inputs;
  std::size_t count = 0;
  const auto next_sample = [&]() -> std::optional<Inputs> {
    if (count == samples.size()) return std::nullopt;
    const Arguments& sample = samples[count++];
    Inputs inputs;
    for (const ValueInfo& input : declared) {
      const auto found = sample.find(input.name);
      if (found != sample.end())
        inputs[input.name] =
            input.shape && input.shape->empty() ? without_rank(found->second) : found->second;
    }
    return inputs;
  };
  options.quantization = std::make_shared<const Quantization>(Quantization{.next_sample = next_sample});
  Quantized result = ingot::quantize(std::move(model), options);
  adopt(std::move(result.model), narrow, std::move(result.keep_float));
}

void Program::autocast_fp8() {
  Model model = uncompiled("autocast_fp8");
  Parameters widened = main.parameters();
  const std::size_t nodes = model.graph.nodes.size();
  widen_fp8_interface(model, widened);
  if (model.graph.nodes.size() != nodes) main = Module(std::move(model), std::move(widened));
}

}  // namespace ingot::mgx
