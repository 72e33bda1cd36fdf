#include "program/executable.h"

#include <algorithm>
#include <utility>
#include <variant>

#include "data/text.h"
#include "ingot/device.h"

namespace ingot::mgx {
namespace {

const Tensor& tensor_of(const Outputs::value_type& output) {
  const auto* tensor = std::get_if<Tensor>(&output.second);
  if (tensor == nullptr)
    fail<UnsupportedError>("output '{}' is not a tensor: run the model with ingot.compile", output.first);
  return *tensor;
}

/// Copies a result whose size was not known beforehand to the start of its buffer.
Tensor stored(const Tensor& result, const Tensor& buffer, const std::string& parameter) {
  const Shape room = shape_of(buffer);
  if (room.type() != result.dtype() || !room.is_standard() || room.elements() < result.elements()) {
    fail<InputError>("parameter '{}' is {}, which cannot hold the result, {}", parameter, to_text(room),
                     to_text(shape_of(result)));
  }
  Tensor start = buffer.strided(result.shape(), row_major_strides(result.shape()));
  copy(result, start);
  return start;
}

}  // namespace

Executable::Executable(ingot::Program compiled, Model source, Options settings, Target place,
                       Description about)
    : program(std::move(compiled)),
      model(std::move(source)),
      options(std::move(settings)),
      target(std::move(place)),
      description(std::move(about)) {
  if (program.stats().at("state_tensors") > 0)
    fail<UnsupportedError>(
        "the model has state, which MIGraphX's programs lack: use ingot.compile or ingot.load");
  for (const auto* values : {&program.inputs(), &program.outputs()}) {
    for (const ValueInfo& value : *values) {
      if (value.shape && value.shape->empty()) rankless_.insert(value.name);
    }
  }
  // The sizes that a model declares for its outputs are not to be trusted where its inputs' vary.
  has_fixed_outputs_ =
      std::ranges::all_of(declared_outputs(program.outputs()), &Output::is_sized) &&
      std::ranges::none_of(description.parameters, [](const auto& each) { return each.second.is_dynamic(); });
  if (!description.buffer_names) return;
  for (const Output& output : outputs()) {
    const auto name = description.buffer_names->find(output.name);
    if (name == description.buffer_names->end() || !output.is_sized ||
        std::ranges::count(buffered_, output.name) > 0)
      continue;
    buffers_.emplace_back(name->second, output.shape);
    buffered_.push_back(output.name);
  }
}

std::vector<Output> Executable::outputs() const {
  std::unique_lock lock(mutex_);
  if (outputs_) return *outputs_;
  lock.unlock();
  std::vector<Output> found = declared_outputs(program.outputs());
  if (std::ranges::any_of(description.parameters,
                          [](const auto& each) { return each.second.is_dynamic(); })) {
    const std::vector<Output> inferred = infer_outputs(model, description.parameters, options.outputs);
    for (std::size_t i = 0; i < found.size(); ++i) {
      const DType type = program.outputs()[i].dtype.value_or(inferred[i].shape.type());
      found[i] = {found[i].name, inferred[i].shape.with_type(type), inferred[i].is_sized};
    }
  }
  lock.lock();
  return *(outputs_ = std::move(found));
}

Tensor Executable::argument(const Arguments& arguments, const std::string& name,
                            const std::string& value) const {
  const auto found = arguments.find(name);
  if (found == arguments.end()) {
    fail<InputError>("Parameter not found: {}; those given are [{}]", name,
                     joined(arguments, ", ", [](const auto& each) { return "'" + each.first + "'"; }));
  }
  return rankless_.contains(value) ? without_rank(found->second) : as_argument(found->second);
}

Inputs Executable::inputs_of(const Arguments& arguments) const {
  Inputs inputs;
  for (const auto& parameter : description.parameters)
    inputs.emplace(parameter.first, argument(arguments, parameter.first, parameter.first));
  return inputs;
}

/// A result without a buffer is on the host with `offload_copy`, and otherwise on the device.
Tensor Executable::delivered(const Tensor& result, std::optional<std::uintptr_t> stream) const {
  if (!description.buffer_names) return result.to_host();
  const std::shared_ptr<Device> device = result.on_host() ? device_of(target) : nullptr;
  Tensor placed = device ? allocate_tensor(*device, result.dtype(), result.shape()) : result;
  if (device) copy(result, placed);
  if (stream) export_tensor(placed, stream);
  return placed;
}

std::vector<Tensor> Executable::run(const Arguments& arguments, std::optional<std::uintptr_t> stream) const {
  const Inputs inputs = inputs_of(arguments);
  std::map<std::string, Tensor> given;
  for (std::size_t i = 0; i < buffers_.size(); ++i)
    given.emplace(buffered_[i], argument(arguments, buffers_[i].first, buffered_[i]));
  RunOptions settings = {.stream = stream};
  if (has_fixed_outputs_) settings.out = given;
  const Outputs outputs = program.run(inputs, settings);
  std::vector<Tensor> results;
  for (const auto& output : outputs) {
    const Tensor& result = tensor_of(output);
    const auto buffer = given.find(output.first);
    results.push_back(as_argument(
        buffer == given.end() ? delivered(result, stream)
        : has_fixed_outputs_  ? result
                              : stored(result, buffer->second, description.buffer_names->at(output.first))));
  }
  return results;
}

std::vector<Tensor> Executable::values(const Names& wanted, const Arguments& arguments) const {
  if (wanted.empty()) return {};
  std::unique_lock lock(mutex_);
  auto tracer = tracer_;
  lock.unlock();
  if (!tracer || tracer->first != wanted) {
    Options settings = options;
    settings.outputs = wanted;
    tracer.emplace(wanted, compile(model, settings));
    lock.lock();
    tracer_ = tracer;
    lock.unlock();
  }
  std::vector<Tensor> results;
  for (const auto& output : tracer->second.run(inputs_of(arguments))) {
    const auto* tensor = std::get_if<Tensor>(&output.second);
    results.push_back(tensor != nullptr ? as_argument(tensor->to_host()) : Tensor());
  }
  return results;
}

}  // namespace ingot::mgx
