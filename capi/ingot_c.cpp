#include "ingot/ingot_c.h"

#include <fmt/core.h>

#include <algorithm>
#include <deque>

#include "ingot/error.h"
#include "ingot/files.h"
#include "ingot/option_table.h"
#include "ingot/program.h"

struct ingot_error {
  ingot_error_kind kind;
  std::string text;
};

namespace ingot {
namespace {

/// C's views of some values, with the names and shapes that those point to.
class Descriptions {
 public:
  void add(const std::string& name, const Tensor& tensor) {
    views_.push_back({names_.emplace_back(name).c_str(), static_cast<int>(tensor.dtype()), tensor.rank(),
                      shapes_.emplace_back(tensor.shape()).data(), tensor.data(), tensor.on_host() ? 0 : 1});
  }

  void add(const ValueInfo& value) {
    Extents& shape = shapes_.emplace_back();
    for (const DeclaredDim& dim : value.shape.value_or(std::vector<DeclaredDim>()))
      shape.push_back(dim.size.value_or(-1));
    views_.push_back({names_.emplace_back(value.name).c_str(),
                      value.dtype ? static_cast<int>(*value.dtype) : 0,
                      value.shape ? static_cast<int>(shape.size()) : -1, shape.data(), nullptr, 0});
  }

  const ingot_tensor* views(std::size_t* count) const {
    if (count != nullptr) *count = views_.size();
    return views_.data();
  }

 private:
  std::deque<std::string> names_;
  std::deque<Extents> shapes_;
  std::vector<ingot_tensor> views_;
};

}  // namespace
}  // namespace ingot

struct ingot_program {
  ingot_program(ingot::Program compiled, const std::string& target, int ordinal)
      : program(std::move(compiled)), device(ingot::open_device(target, ordinal)) {
    for (const ingot::ValueInfo& input : program.inputs()) inputs.add(input);
    for (const ingot::ValueInfo& output : program.outputs()) outputs.add(output);
  }

  ingot::Program program;
  std::shared_ptr<ingot::Device> device;
  ingot::Descriptions inputs;
  ingot::Descriptions outputs;
};

struct ingot_outputs {
  ingot::Outputs owners;
  ingot::Descriptions tensors;
};

namespace ingot {
namespace {

template <class Kind>
bool is(const std::exception& error) {
  return dynamic_cast<const Kind*>(&error) != nullptr;
}

ingot_error_kind kind_of(const std::exception& error) {
  if (is<FileError>(error) || is<std::filesystem::filesystem_error>(error)) return INGOT_FILE_ERROR;
  if (is<ModelError>(error)) return is<UnsupportedError>(error) ? INGOT_UNSUPPORTED_ERROR : INGOT_MODEL_ERROR;
  if (is<OptionError>(error)) return INGOT_OPTION_ERROR;
  if (is<InputError>(error)) return INGOT_INPUT_ERROR;
  if (is<OutOfMemoryError>(error) || is<std::bad_alloc>(error)) return INGOT_OUT_OF_MEMORY_ERROR;
  return is<DeviceError>(error) ? INGOT_DEVICE_ERROR : INGOT_INTERNAL_ERROR;
}

ingot_error* attempt(const auto& work) noexcept {
  try {
    work();
    return nullptr;
  } catch (const std::exception& error) {
    return new ingot_error{kind_of(error), error.what()};
  }
}

template <class T>
T* required(T* pointer, const char* what) {
  if (pointer == nullptr) throw InputError(fmt::format("{} is NULL", what));
  return pointer;
}

template <class T>
std::span<const T> array_of(const T* items, std::size_t count, const char* what) {
  return {count > 0 ? required(items, what) : items, count};
}

Tensor borrowed(const ingot_tensor& view, const ingot_program& program) {
  const std::string name = required(view.name, "a tensor's name");
  const std::optional<DType> dtype = dtype_from_onnx(view.dtype);
  if (!dtype)
    throw InputError(
        fmt::format("'{}' has the type {}, which is not a numeric type of ONNX", name, view.dtype));
  if (view.rank < 0 || view.rank > most_axes)
    throw InputError(fmt::format("'{}' has the rank {}", name, view.rank));
  const auto sizes = array_of(view.shape, view.rank, "a tensor's shape");
  const Extents shape(sizes.begin(), sizes.end());
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] < 0)
      throw InputError(fmt::format("'{}' has the negative size {} in axis {}", name, shape[axis], axis));
  }
  if (view.on_device != 0 && !program.device)
    throw InputError(
        fmt::format("'{}' is on a device, but the program runs on {}", name, program.program.target()));
  const Tensor tensor = view.on_device != 0
                            ? Tensor(*dtype, shape, {}, view.data, nullptr, Memory::device, program.device)
                            : Tensor(*dtype, shape, {}, view.data, nullptr);
  if (view.data == nullptr && tensor.elements() > 0)
    throw InputError(fmt::format("the data of '{}' is NULL", name));
  return tensor;
}

Inputs request_of(const ingot_program& program, std::span<const ingot_tensor> views) {
  Inputs request;
  for (const ValueInfo& input : program.program.inputs()) {
    if (input.is_optional) {
      request[input.name] = std::monostate();
    } else if (input.is_sequence) {
      request[input.name] = std::vector<Tensor>();
    }
  }
  for (const ingot_tensor& view : views) {
    const Tensor tensor = borrowed(view, program);
    const std::vector<ValueInfo>& declared = program.program.inputs();
    const auto input = std::ranges::find(declared, view.name, &ValueInfo::name);
    Datum& datum = request[view.name];
    if (input == declared.end() || !input->is_sequence) {
      if (std::holds_alternative<Tensor>(datum))
        throw InputError(fmt::format("'{}' is given twice", view.name));
      datum = tensor;
    } else if (auto* items = std::get_if<std::vector<Tensor>>(&datum)) {
      items->push_back(tensor);
    } else {
      datum = std::vector{tensor};
    }
  }
  return request;
}

}  // namespace
}  // namespace ingot

using namespace ingot;

const char* ingot_version() { return INGOT_VERSION; }

ingot_error_kind ingot_error_kind_of(const ingot_error* error) { return error->kind; }
const char* ingot_error_text(const ingot_error* error) { return error != nullptr ? error->text.c_str() : ""; }

ingot_error* ingot_compile(const char* onnx_file, const ingot_option* options, size_t option_count,
                           ingot_program** program) {
  return attempt([&] {
    *required(program, "program") = nullptr;
    Options chosen;
    for (const ingot_option& option : array_of(options, option_count, "options"))
      set_option(chosen,
                 {required(option.name, "an option's name"), required(option.value, "an option's value")});
    Model model = read_onnx_for(required(onnx_file, "onnx_file"), chosen.target);
    resolve_shapes(chosen, model.graph.inputs);
    *program = new ingot_program(compile(std::move(model), chosen), chosen.target, chosen.device);
  });
}

ingot_error* ingot_load(const char* file, const char* target, int device, ingot_program** program) {
  return attempt([&] {
    *required(program, "program") = nullptr;
    const Program loaded =
        load(required(file, "file"), target != nullptr ? std::optional<std::string>(target) : std::nullopt,
             device);
    *program = new ingot_program(loaded, target != nullptr ? target : loaded.target(), device);
  });
}

ingot_error* ingot_save(const ingot_program* program, const char* file) {
  return attempt([&] { required(program, "program")->program.save(required(file, "file")); });
}

const ingot_tensor* ingot_program_inputs(const ingot_program* program, size_t* count) {
  return program->inputs.views(count);
}

const ingot_tensor* ingot_program_outputs(const ingot_program* program, size_t* count) {
  return program->outputs.views(count);
}

ingot_error* ingot_run(const ingot_program* program, const ingot_tensor* inputs, size_t input_count,
                       ingot_outputs** outputs) {
  return attempt([&] {
    *required(outputs, "outputs") = nullptr;
    const Inputs request = request_of(*required(program, "program"), array_of(inputs, input_count, "inputs"));
    auto results = std::make_unique<ingot_outputs>();
    results->owners = program->program.run(request);
    for (const auto& [name, datum] : results->owners) {
      if (const auto* tensor = std::get_if<Tensor>(&datum)) results->tensors.add(name, *tensor);
      if (const auto* items = std::get_if<std::vector<Tensor>>(&datum)) {
        for (const Tensor& item : *items) results->tensors.add(name, item);
      }
    }
    *outputs = results.release();
  });
}

const ingot_tensor* ingot_outputs_tensors(const ingot_outputs* outputs, size_t* count) {
  return outputs->tensors.views(count);
}

ingot_error* ingot_run_into(const ingot_program* program, const ingot_tensor* inputs, size_t input_count,
                            const ingot_tensor* buffers, size_t buffer_count, const uintptr_t* stream) {
  return attempt([&] {
    const Inputs request = request_of(*required(program, "program"), array_of(inputs, input_count, "inputs"));
    RunOptions options;
    for (const ingot_tensor& buffer : array_of(buffers, buffer_count, "buffers")) {
      const Tensor tensor = borrowed(buffer, *program);
      if (!options.out.emplace(buffer.name, tensor).second)
        throw InputError(fmt::format("'{}' is given twice", buffer.name));
    }
    if (stream != nullptr) options.stream = *stream;
    program->program.run(request, options);
  });
}

void ingot_error_free(ingot_error* error) { delete error; }
void ingot_program_free(ingot_program* program) { delete program; }
void ingot_outputs_free(ingot_outputs* outputs) { delete outputs; }
