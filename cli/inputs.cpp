#include "inputs.h"

#include <fmt/core.h>

#include <algorithm>
#include <random>

#include "arrays.h"
#include "ingot/error.h"
#include "output.h"

namespace ingot::cli {
namespace {

using SymbolSizes = std::map<std::string, std::int64_t>;

/// The arrays that NAME=FILE or a bare path gives, and that path.
std::pair<Inputs, std::string> read_setting(const std::string& setting,
                                            const std::vector<ValueInfo>& declared) {
  if (const auto [input, file] = split_setting(setting, declared); input != nullptr)
    return {{{input->name, read_array(file, *input)}}, file};
  if (setting.find('=') == setting.npos || std::filesystem::exists(setting))
    return {read_arrays(setting, declared), setting};
  throw InputError(fmt::format("--input is '{}', but must be NAME=FILE for one of the model's inputs: {}",
                               setting, quoted_names(declared)));
}

void learn_sizes(const ValueInfo& input, const Extents& shape, SymbolSizes& sizes) {
  if (!input.shape || input.shape->size() != shape.size()) return;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    const std::string& symbol = (*input.shape)[axis].name;
    if (!symbol.empty()) sizes.emplace(symbol, shape[axis]);
  }
}

Inputs read_files(const std::vector<ValueInfo>& declared, const Arguments& arguments, SymbolSizes& sizes) {
  Inputs inputs;
  for (const std::string& setting : input_settings(arguments)) {
    const auto [arrays, file] = read_setting(setting, declared);
    for (const auto& [name, datum] : arrays) {
      const ValueInfo& input = *std::ranges::find(declared, name, &ValueInfo::name);
      const auto& tensor = std::get<Tensor>(datum);
      print("input {}: {} from {}", name, to_string(tensor), file);
      learn_sizes(input, tensor.shape(), sizes);
      if (input.is_sequence) {
        Datum& sequence = inputs.try_emplace(name, std::vector<Tensor>()).first->second;
        std::get<std::vector<Tensor>>(sequence).push_back(tensor);
      } else if (!inputs.emplace(name, tensor).second) {
        throw InputError(fmt::format("--input gives '{}' two files, but it is not a sequence", name));
      }
    }
  }
  return inputs;
}

Extents choose_shape(const ValueInfo& input, const Options& options, SymbolSizes& sizes) {
  if (const auto fixed = options.input_shapes.find(input.name); fixed != options.input_shapes.end())
    return fixed->second;
  if (!input.shape)
    throw InputError(fmt::format("input '{}' declares no shape: give it --shape or --input", input.name));
  Extents shape;
  for (const DeclaredDim& dim : *input.shape) {
    if (dim.size || sizes.contains(dim.name)) {
      shape.push_back(dim.size ? *dim.size : sizes.at(dim.name));
      continue;
    }
    if (dim.name.empty()) {
      print("axis {} of {} is free: taking 1 (choose with --shape {}=SIZES)", shape.size(), input.name,
            input.name);
    } else {
      print("{} is free: taking 1 (choose with --shape {}=SIZE)", dim.name, dim.name);
      sizes[dim.name] = 1;
    }
    shape.push_back(1);
  }
  return shape;
}

/// Floats are normal, and bytes take any value, as pixels do. Other integers are 0 or 1, which are valid as
/// indices and as masks; the first is 1, so that no mask is empty.
Tensor generate(DType dtype, const Extents& shape, std::mt19937_64& random) {
  const Tensor values = Tensor::empty(is_float(dtype) ? DType::f32 : DType::u8, shape);
  const bool is_byte = dtype == DType::u8 || dtype == DType::i8;
  std::normal_distribution<float> normal;
  for (std::int64_t i = 0; i < values.elements(); ++i) {
    if (is_float(dtype)) {
      values.data_as<float>()[i] = normal(random);
    } else {
      values.data_as<std::uint8_t>()[i] = is_byte ? random() % 256 : i == 0 ? 1 : random() % 2;
    }
  }
  return values.cast(dtype);
}

/// The value that --fill0 or --fill1 gives each input.
std::map<std::string, double> fillings(const std::vector<ValueInfo>& declared, const Arguments& arguments) {
  std::map<std::string, double> values;
  for (const int value : {0, 1}) {
    for (const std::string& name : value == 0 ? arguments.zeros : arguments.ones) {
      if (std::ranges::count(declared, name, &ValueInfo::name) == 0) {
        throw InputError(fmt::format("--fill{} names '{}', but the model's inputs are {}", value, name,
                                     quoted_names(declared)));
      }
      values[name] = value;
    }
  }
  return values;
}

Tensor filled(DType dtype, const Extents& shape, double value) {
  return Tensor::from_doubles(dtype, {}, {&value, 1}).strided(shape, Extents(shape.size(), 0)).dense();
}

}  // namespace

std::pair<const ValueInfo*, std::string> split_setting(const std::string& setting,
                                                       const std::vector<ValueInfo>& declared) {
  for (const ValueInfo& input : declared) {
    if (setting.starts_with(input.name + "=")) return {&input, setting.substr(input.name.size() + 1)};
  }
  return {nullptr, setting};
}

Inputs make_inputs(const std::vector<ValueInfo>& declared, const Arguments& arguments,
                   const Options& options) {
  SymbolSizes sizes = options.symbol_sizes;
  Inputs inputs = read_files(declared, arguments, sizes);
  for (const ValueInfo& input : declared) {
    if (options.input_shapes.contains(input.name))
      learn_sizes(input, options.input_shapes.at(input.name), sizes);
  }

  std::mt19937_64 random(arguments.options.seed.value_or(0));
  std::map<std::string, double> values = fillings(declared, arguments);
  for (const ValueInfo& input : declared) {
    if (inputs.contains(input.name)) continue;
    const bool is_state = options.state.contains(input.name);
    const auto is_fixed = [](const DeclaredDim& dim) { return dim.size.has_value(); };
    if (is_state && !values.contains(input.name) && input.shape &&
        std::ranges::all_of(*input.shape, is_fixed))
      continue;
    if (input.is_optional && !is_state) {
      print("input {}: left empty", input.name);
      inputs[input.name] = std::monostate();
      continue;
    }
    if (!input.dtype)
      throw InputError(fmt::format("input '{}' declares no type: give it --input", input.name));
    const Extents shape = choose_shape(input, options, sizes);
    if (is_state) values.try_emplace(input.name, 0);
    const bool is_filled = values.contains(input.name);
    const Tensor tensor = is_filled ? filled(*input.dtype, shape, values.at(input.name))
                                    : generate(*input.dtype, shape, random);
    print("input {}: {}{}, {}", input.name, input.is_sequence ? "a sequence of one " : "", to_string(tensor),
          is_filled ? "filled" : "generated");
    inputs[input.name] = input.is_sequence ? Datum(std::vector{tensor}) : Datum(tensor);
  }
  return inputs;
}

}  // namespace ingot::cli
