// Reading ONNX models, with MIGraphX's ways of giving their sizes.
#include <algorithm>
#include <utility>

#include "data/text.h"
#include "ingot/files.h"
#include "ingot/log.h"
#include "program/program.h"

namespace ingot::mgx {
namespace {

Range default_range(const ParseOptions& options) {
  if (options.default_size != 0 && options.default_range.value_or(Range(1)) != Range(1))
    fail<OptionError>("give default_dim_value or default_dyn_dim_value, but not both");
  return options.default_size != 0 ? Range(options.default_size)
                                   : options.default_range.value_or(Range(1, unbounded));
}

std::map<std::string, std::vector<Range>> given_ranges(const ParseOptions& options) {
  if (!options.sizes.empty() && !options.ranges.empty())
    fail<OptionError>("give map_input_dims or map_dyn_input_dims, but not both");
  std::map<std::string, std::vector<Range>> given = options.ranges;
  for (const auto& [name, sizes] : options.sizes) {
    std::vector<Range>& ranges = given[name];
    for (const std::int64_t size : sizes) ranges.emplace_back(size);
  }
  return given;
}

/// Scripts give one set of sizes to several models, so a spare name is no error. It may be a misspelling,
/// though.
void report_spare_names(const Model& model, const ParseOptions& options, const auto& given) {
  const std::vector<ValueInfo>& inputs = model.graph.inputs;
  const auto is_sized = [&](const ValueInfo& input) { return given.contains(input.name); };
  const LogLevel level = std::ranges::all_of(inputs, is_sized) ? LogLevel::info : LogLevel::warning;
  for (const auto& entry : given) {
    if (std::ranges::count(inputs, entry.first, &ValueInfo::name) > 0 || !is_logged(level)) continue;
    write_log(level, fmt::format("sizes are given for '{}', but the model's inputs are {}", entry.first,
                                 joined(inputs, ", ",
                                        [](const ValueInfo& input) { return "'" + input.name + "'"; })));
  }
  for (const auto& entry : options.by_symbol) {
    const auto has_it = [&](const ValueInfo& input) {
      return input.shape && std::ranges::count(*input.shape, entry.first, &DeclaredDim::name) > 0;
    };
    if (std::ranges::none_of(inputs, has_it) && is_logged(LogLevel::warning))
      write_log(LogLevel::warning,
                fmt::format("dim_params names '{}', which no input's shape has", entry.first));
  }
}

/// Free axes keep the model's symbols, which tell the compiler what is likely to be equal. Returns whether
/// the declaration has changed.
bool redeclare(ValueInfo& input, const std::vector<Range>& ranges) {
  if (input.shape && input.shape->empty() && ranges == std::vector{Range(1)}) return false;
  const bool has_rank = input.shape && input.shape->size() == ranges.size();
  std::vector<DeclaredDim> axes = has_rank ? *input.shape : std::vector<DeclaredDim>(ranges.size());
  bool has_changed = !has_rank;
  for (std::size_t i = 0; i < axes.size(); ++i) {
    const std::optional<std::int64_t> size =
        ranges[i].is_fixed() ? std::optional(ranges[i].max) : std::nullopt;
    if (axes[i].size == size) continue;
    axes[i] = {size, ""};
    has_changed = true;
  }
  input.shape = std::move(axes);
  return has_changed;
}

Program adapted(Model model, const ParseOptions& options) {
  const Range usual = default_range(options);
  const std::map<std::string, std::vector<Range>> given = given_ranges(options);
  report_spare_names(model, options, given);
  Parameters parameters;
  bool has_changed = false;
  for (ValueInfo& input : model.graph.inputs) {
    if (!given.contains(input.name) && !input.shape) {
      parameters.emplace_back(input.name, declared_shape(input));
      continue;
    }
    std::vector<Range> ranges;
    for (const DeclaredDim& axis : input.shape.value_or(std::vector<DeclaredDim>())) {
      const auto named = options.by_symbol.find(axis.name);
      ranges.push_back(axis.size                          ? Range(*axis.size)
                       : named != options.by_symbol.end() ? named->second
                                                          : usual);
    }
    if (given.contains(input.name)) ranges = given.at(input.name);
    const Shape shape = Shape::ranged(input.dtype.value_or(DType::f32), ranges);
    const bool is_static = shape.is_dynamic() && std::ranges::all_of(ranges, &Range::is_fixed);
    parameters.emplace_back(input.name, is_static ? Shape(shape.type(), shape.lens()) : shape);
    has_changed = redeclare(input, ranges) || has_changed;
  }
  for (ValueInfo& output : model.graph.outputs) {
    if (has_changed) output.shape.reset();
  }
  restate_dialect(model);
  promote_operands(model);
  widen_fp8_arithmetic(model);
  bound_and_size_loops(model, parameters, options.loops);
  return {Module(std::move(model), std::move(parameters))};
}

}  // namespace

Program parse_file(const std::filesystem::path& file, const ParseOptions& options) {
  // The program keeps its model, so large weights must not stay on the heap.
  if (options.data_folder.empty()) return adapted(read_onnx_for(file, "ref"), options);
  const Tensor bytes = map_file(file);
  return parse_bytes({bytes.data_as<std::byte>(), static_cast<std::size_t>(bytes.bytes())}, options);
}

Program parse_bytes(std::span<const std::byte> bytes, const ParseOptions& options) {
  return adapted(parse_onnx(bytes, options.data_folder), options);
}

void refuse_tensorflow() {
  fail<UnsupportedError>(
      "Ingot does not read TensorFlow graphs: convert it to ONNX, as tf2onnx does, and use parse_onnx");
}

}  // namespace ingot::mgx
