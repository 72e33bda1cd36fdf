// What C's handles hold, and the passage of tensors and errors between C and C++.
#pragma once

#include <fmt/core.h>

#include <deque>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "ingot/error.h"
#include "ingot/ingot_c.h"
#include "ingot/program.h"

namespace ingot::capi {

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

}  // namespace ingot::capi

struct ingot_error {
  ingot_error_kind kind;
  std::string text;
};

struct ingot_program {
  ingot_program(ingot::Program compiled, const std::string& target, int ordinal)
      : program(std::move(compiled)), device(ingot::open_device(target, ordinal)) {
    for (const ingot::ValueInfo& input : program.inputs()) inputs.add(input);
    for (const ingot::ValueInfo& output : program.outputs()) outputs.add(output);
  }

  ingot::Program program;
  std::shared_ptr<ingot::Device> device;
  ingot::capi::Descriptions inputs;
  ingot::capi::Descriptions outputs;
};

struct ingot_outputs {
  explicit ingot_outputs(ingot::Outputs results);

  ingot::Outputs owners;
  ingot::capi::Descriptions tensors;
};

namespace ingot::capi {

ingot_error_kind kind_of(const std::exception& error);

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

/// Tensors over the caller's memory, by name.
std::map<std::string, Tensor> borrowed_by_name(const ingot_program& program,
                                               std::span<const ingot_tensor> views);
Inputs request_of(const ingot_program& program, std::span<const ingot_tensor> views);

}  // namespace ingot::capi
