#include "inputs.h"

#include <random>

#include "base/check.h"
#include "npy.h"
#include "output.h"

namespace ingot::cli {
namespace {

using SymbolSizes = std::map<std::string, std::int64_t>;

/// The input that NAME=FILE means, and the file. A model with one input needs no name.
std::pair<const ValueInfo*, std::string> resolve(const std::string& setting,
                                                 const std::vector<ValueInfo>& declared) {
  std::vector<std::string> names;
  for (const ValueInfo& input : declared) {
    if (setting.starts_with(input.name + "=")) return {&input, setting.substr(input.name.size() + 1)};
    names.push_back(input.name);
  }
  if (declared.size() == 1 && (setting.find('=') == setting.npos || std::filesystem::exists(setting)))
    return {declared.data(), setting};
  fail<InputError>("--input is '{}', but must be NAME=FILE.npy for one of the model's inputs: {}", setting,
                   join(names));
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
  for (const std::string& setting : arguments.inputs) {
    const auto [input, file] = resolve(setting, declared);
    const Tensor tensor = read_npy(file, input->dtype);
    print("input {}: {} from {}", input->name, tensor, file);
    learn_sizes(*input, tensor.shape(), sizes);
    if (input->is_sequence) {
      Datum& sequence = inputs.try_emplace(input->name, std::vector<Tensor>()).first->second;
      std::get<std::vector<Tensor>>(sequence).push_back(tensor);
    } else if (!inputs.emplace(input->name, tensor).second) {
      fail<InputError>("--input gives '{}' two files, but it is not a sequence", input->name);
    }
  }
  return inputs;
}

Extents choose_shape(const ValueInfo& input, const Options& options, SymbolSizes& sizes) {
  if (const auto fixed = options.input_shapes.find(input.name); fixed != options.input_shapes.end())
    return fixed->second;
  if (!input.shape) fail<InputError>("input '{}' declares no shape: give it --shape or --input", input.name);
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

}  // namespace

Inputs make_inputs(const std::vector<ValueInfo>& declared, const Arguments& arguments,
                   const Options& options) {
  SymbolSizes sizes = options.symbol_sizes;
  Inputs inputs = read_files(declared, arguments, sizes);
  for (const ValueInfo& input : declared) {
    if (options.input_shapes.contains(input.name))
      learn_sizes(input, options.input_shapes.at(input.name), sizes);
  }

  std::mt19937_64 random(arguments.seed);
  for (const ValueInfo& input : declared) {
    if (inputs.contains(input.name)) continue;
    if (input.is_optional) {
      print("input {}: left empty", input.name);
      inputs[input.name] = std::monostate();
      continue;
    }
    if (!input.dtype) fail<InputError>("input '{}' declares no type: give it --input", input.name);
    const Tensor tensor = generate(*input.dtype, choose_shape(input, options, sizes), random);
    print("input {}: {}{}, generated", input.name, input.is_sequence ? "a sequence of one " : "", tensor);
    inputs[input.name] = input.is_sequence ? Datum(std::vector{tensor}) : Datum(tensor);
  }
  return inputs;
}

}  // namespace ingot::cli
