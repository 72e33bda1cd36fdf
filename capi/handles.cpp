#include "handles.h"

#include <algorithm>
#include <filesystem>
#include <utility>

#include "ingot/files.h"

ingot_outputs::ingot_outputs(ingot::Outputs results) : owners(std::move(results)) {
  for (const auto& [name, datum] : owners) {
    if (const auto* tensor = std::get_if<ingot::Tensor>(&datum)) tensors.add(name, *tensor);
    if (const auto* items = std::get_if<std::vector<ingot::Tensor>>(&datum)) {
      for (const ingot::Tensor& item : *items) tensors.add(name, item);
    }
  }
}

namespace ingot::capi {
namespace {

template <class Kind>
bool is(const std::exception& error) {
  return dynamic_cast<const Kind*>(&error) != nullptr;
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

}  // namespace

ingot_error_kind kind_of(const std::exception& error) {
  if (is<FileError>(error) || is<std::filesystem::filesystem_error>(error)) return INGOT_FILE_ERROR;
  if (is<ModelError>(error)) return is<UnsupportedError>(error) ? INGOT_UNSUPPORTED_ERROR : INGOT_MODEL_ERROR;
  if (is<OptionError>(error)) return INGOT_OPTION_ERROR;
  if (is<InputError>(error)) return INGOT_INPUT_ERROR;
  if (is<OutOfMemoryError>(error) || is<std::bad_alloc>(error)) return INGOT_OUT_OF_MEMORY_ERROR;
  return is<DeviceError>(error) ? INGOT_DEVICE_ERROR : INGOT_INTERNAL_ERROR;
}

std::map<std::string, Tensor> borrowed_by_name(const ingot_program& program,
                                               std::span<const ingot_tensor> views) {
  std::map<std::string, Tensor> tensors;
  for (const ingot_tensor& view : views) {
    const Tensor tensor = borrowed(view, program);
    if (!tensors.emplace(view.name, tensor).second)
      throw InputError(fmt::format("'{}' is given twice", view.name));
  }
  return tensors;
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

}  // namespace ingot::capi
