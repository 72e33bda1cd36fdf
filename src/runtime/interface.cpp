#include "runtime/interface.h"

#include <algorithm>
#include <set>

#include "base/check.h"

namespace ingot::runtime {
namespace {

bool has_name(const std::vector<ValueInfo>& infos, const std::string& name) {
  return std::ranges::find(infos, name, &ValueInfo::name) != infos.end();
}

}  // namespace

void note_named_sizes(const ValueInfo& declared, const Extents& shape,
                      std::map<std::string, std::int64_t>& named) {
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    const DeclaredDim* dim = declared_axis(declared, axis);
    if (dim != nullptr && !dim->size && !dim->name.empty()) named.emplace(dim->name, shape[axis]);
  }
}

void check_tensor(const ValueInfo& declared, const Tensor& tensor) {
  if (!tensor.defined()) {
    fail<InputError>("input '{}' must be {}, but holds no tensor", declared.name, describe_type(declared));
  }
  const std::string problem = declared.dtype && *declared.dtype != tensor.dtype()
                                  ? text("its type is {}, not {}", tensor.dtype(), *declared.dtype)
                                  : shape_problem(declared, tensor.shape());
  if (!problem.empty()) {
    fail<InputError>("input '{}' must be {}, but is {}: {}", declared.name, describe_type(declared), tensor,
                     problem);
  }
}

namespace {

template <class Map>
void require_known_inputs(const std::vector<ValueInfo>& declared, const Map& given) {
  for (const auto& entry : given) {
    if (!has_name(declared, entry.first)) {
      fail<InputError>("the model has no input '{}'; its inputs are {}", entry.first, quoted_names(declared));
    }
  }
}

void fix_shape(ValueInfo& input, const Extents& shape) {
  std::string problem = shape_problem(input, shape);
  if (input.is_sequence) problem = "a sequence has no one shape";
  if (std::ranges::any_of(shape, [](std::int64_t size) { return size < 0; })) problem = "a size is negative";
  if (!problem.empty()) {
    fail<OptionError>("input '{}' is {}, and cannot be given the shape {}: {}", input.name,
                      describe_type(input), shape, problem);
  }
  input.shape.emplace();
  for (const std::int64_t size : shape) input.shape->push_back({size, ""});
}

void apply_options(ValueInfo& info, const Options& options) {
  if (const auto type = options.io_types.find(info.name); type != options.io_types.end())
    info.dtype = type->second;
  if (!info.shape) return;
  for (DeclaredDim& dim : *info.shape) {
    const auto size = options.symbol_sizes.find(dim.name);
    if (!dim.size && size != options.symbol_sizes.end()) dim = {size->second, ""};
  }
}

void require_known_symbols(const std::vector<ValueInfo>& inputs, const Options& options) {
  std::set<std::string> names;
  for (const ValueInfo& input : inputs) {
    for (const DeclaredDim& dim : input.shape.value_or(std::vector<DeclaredDim>())) {
      if (!dim.size && !dim.name.empty()) names.insert(dim.name);
    }
  }
  for (const auto& [name, size] : options.symbol_sizes) {
    if (!names.contains(name)) {
      fail<OptionError>("the inputs have no symbolic size '{}'; they have {}", name,
                        names.empty() ? "none" : "'" + join(names, "', '") + "'");
    }
    if (size < 0) fail<OptionError>("the size '{}' cannot be negative, but is {}", name, size);
  }
}

/// With `by_position`, free axes at the same position of different inputs get the same sample.
Signature guess(const std::vector<ValueInfo>& declared, bool by_position) {
  // A batch, a sequence and an image's sides. Multiples of 32 pass the strides of most networks.
  constexpr std::int64_t typical[] = {2, 128, 224, 256};
  constexpr std::size_t most_typical_axes = 3;
  Signature signature;
  std::map<std::string, std::int64_t> named;
  std::set<std::int64_t> taken;
  for (const ValueInfo& input : declared) {
    const auto free_axes =
        std::ranges::count_if(*input.shape, [](const DeclaredDim& dim) { return !dim.size; });
    Extents shape;
    for (const DeclaredDim& dim : *input.shape) {
      const std::size_t axis = shape.size();
      const bool is_typical = axis < std::size(typical) && free_axes <= most_typical_axes;
      std::int64_t sample = is_typical ? typical[axis] : static_cast<std::int64_t>(2 + 2 * axis);
      while (!by_position && taken.contains(sample)) sample += is_typical && axis > 0 ? 32 : 1;
      if (!dim.size && !dim.name.empty()) sample = named.emplace(dim.name, sample).first->second;
      if (!dim.size) taken.insert(sample);
      shape.push_back(dim.size.value_or(sample));
    }
    signature.add_port({});
    signature.add_tensor(input, *input.dtype, shape);
  }
  return signature;
}

}  // namespace

std::string shape_problem(const ValueInfo& declared, const Extents& shape) {
  if (!declared.shape || declared.is_sequence) return "";
  if (declared.shape->size() != shape.size())
    return text("its rank is {}, not {}", shape.size(), declared.shape->size());
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    const std::optional<std::int64_t>& size = (*declared.shape)[axis].size;
    if (size && *size != shape[axis]) return text("axis {} has size {}, not {}", axis, shape[axis], *size);
  }
  return "";
}

std::string describe_type(const ValueInfo& info) {
  std::string type = info.dtype ? to_string(*info.dtype) : "a tensor";
  if (info.shape) {
    std::vector<std::string> sizes;
    for (const DeclaredDim& dim : *info.shape) {
      sizes.push_back(dim.size ? to_string(*dim.size) : dim.name.empty() ? "?" : dim.name);
    }
    type += to_string(sizes);
  }
  return info.is_sequence ? "a sequence of " + type : type;
}

std::string quoted_names(const std::vector<ValueInfo>& infos) {
  std::vector<std::string> names;
  for (const ValueInfo& info : infos) names.push_back("'" + info.name + "'");
  return names.empty() ? "none" : join(names);
}

std::vector<ValueInfo> declared_inputs(const Model& model, const Options& options) {
  std::vector<ValueInfo> inputs = model.graph.inputs;
  require_known_symbols(inputs, options);
  for (ValueInfo& input : inputs) apply_options(input, options);
  for (const auto& [name, shape] : options.input_shapes) {
    const auto input = std::ranges::find(inputs, name, &ValueInfo::name);
    if (input == inputs.end()) {
      fail<OptionError>("a shape is given for '{}', but the model's inputs are {}", name,
                        quoted_names(inputs));
    }
    fix_shape(*input, shape);
  }
  return inputs;
}

std::vector<ValueInfo> declared_outputs(const Model& model, const Options& options) {
  const std::vector<ValueInfo>& own = model.graph.outputs;
  std::vector<ValueInfo> outputs = options.outputs.empty() ? own : std::vector<ValueInfo>();
  for (const std::string& name : options.outputs) {
    const auto output = std::ranges::find(own, name, &ValueInfo::name);
    outputs.push_back(output != own.end() ? *output : ValueInfo{.name = name});
  }
  for (ValueInfo& output : outputs) apply_options(output, options);
  for (const auto& entry : options.io_types) {
    if (!has_name(model.graph.inputs, entry.first) && !has_name(outputs, entry.first)) {
      fail<OptionError>("io_types names '{}', but the inputs are {} and the outputs are {}", entry.first,
                        quoted_names(model.graph.inputs), quoted_names(outputs));
    }
  }
  return outputs;
}

Values checked_arguments(const std::vector<ValueInfo>& declared, const Inputs& inputs) {
  Values arguments;
  arguments.ports.reserve(declared.size());
  arguments.tensors.reserve(declared.size());
  std::size_t found = 0;
  for (const ValueInfo& input : declared) {
    const auto entry = inputs.find(input.name);
    const Datum* datum = entry != inputs.end() ? &entry->second : nullptr;
    found += datum != nullptr ? 1 : 0;
    const auto* tensor = std::get_if<Tensor>(datum);
    const auto* sequence = std::get_if<std::vector<Tensor>>(datum);
    if (tensor != nullptr && !input.is_sequence) {
      check_tensor(input, *tensor);
      arguments.ports.emplace_back();
      arguments.tensors.push_back(*tensor);
    } else if (sequence != nullptr && input.is_sequence) {
      for (const Tensor& item : *sequence) check_tensor(input, item);
      arguments.ports.push_back({Port::Kind::sequence, static_cast<int>(sequence->size())});
      arguments.tensors.insert(arguments.tensors.end(), sequence->begin(), sequence->end());
    } else if (tensor == nullptr && sequence == nullptr && input.is_optional) {
      arguments.ports.push_back({Port::Kind::none, 0});
    } else {
      require_known_inputs(declared, inputs);
      fail<InputError>("input '{}' must be {}, but is {}", input.name, describe_type(input),
                       tensor != nullptr     ? to_string(*tensor)
                       : sequence != nullptr ? "a sequence"
                                             : "missing");
    }
  }
  if (found != inputs.size()) require_known_inputs(declared, inputs);
  return arguments;
}

Signature signature_of_shapes(const std::vector<ValueInfo>& declared,
                              const std::map<std::string, Extents>& shapes) {
  require_known_inputs(declared, shapes);
  Signature signature;
  for (const ValueInfo& input : declared) {
    const auto entry = shapes.find(input.name);
    if (entry == shapes.end() && input.is_optional) {
      signature.add_port({Port::Kind::none, 0});
      continue;
    }
    if (input.is_sequence || !input.dtype) {
      fail<InputError>("input '{}' is {}, which a shape cannot describe", input.name, describe_type(input));
    }
    Extents shape;
    if (entry != shapes.end()) {
      shape = entry->second;
    } else if (input.shape &&
               std::ranges::all_of(*input.shape, [](const DeclaredDim& dim) { return !!dim.size; })) {
      for (const DeclaredDim& dim : *input.shape) shape.push_back(*dim.size);
    } else {
      fail<InputError>("input '{}' is {}, so its shape must be given", input.name, describe_type(input));
    }
    std::string problem = shape_problem(input, shape);
    if (std::ranges::any_of(shape, [](std::int64_t size) { return size < 0; }))
      problem = "a size is negative";
    if (!problem.empty()) {
      fail<InputError>("input '{}' must be {}, but has the shape {}: {}", input.name, describe_type(input),
                       shape, problem);
    }
    signature.add_port({});
    signature.add_tensor(input, *input.dtype, shape);
  }
  return signature;
}

std::vector<Signature> guessed_signatures(const std::vector<ValueInfo>& declared) {
  const auto is_open = [](const ValueInfo& x) {
    return !x.dtype || !x.shape || x.is_sequence || x.is_optional;
  };
  if (std::ranges::any_of(declared, is_open)) return {};
  std::vector<Signature> guesses = {guess(declared, /*by_position=*/true),
                                    guess(declared, /*by_position=*/false)};
  if (guesses[0] == guesses[1]) guesses.pop_back();
  return guesses;
}

}  // namespace ingot::runtime
