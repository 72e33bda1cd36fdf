#include "llm/checkpoint/checkpoint.h"

#include <algorithm>
#include <utility>

#include "base/check.h"

namespace ingot::llm {

Checkpoint::Checkpoint(StoredTensors tensors, std::filesystem::path folder, std::string root)
    : tensors_(std::move(tensors)), folder_(std::move(folder)), root_(std::move(root)) {}

const StoredTensor* Checkpoint::find(const std::string& name) const {
  auto found = tensors_.find(name);
  if (found == tensors_.end() && name.starts_with(root_)) found = tensors_.find(name.substr(root_.size()));
  return found != tensors_.end() ? &found->second : nullptr;
}

std::vector<std::string> Checkpoint::names_after(const std::string& prefix) const {
  std::vector<std::string> ends;
  const auto collect = [&](const std::string& start) {
    for (auto i = tensors_.lower_bound(start); i != tensors_.end() && i->first.starts_with(start); ++i)
      ends.push_back(i->first.substr(start.size()));
  };
  collect(prefix);
  if (ends.empty() && prefix.starts_with(root_)) collect(prefix.substr(root_.size()));
  return ends;
}

const StoredTensor& Checkpoint::at(const std::string& name) const {
  const StoredTensor* tensor = find(name);
  if (tensor == nullptr)
    fail<ModelError>("'{}' lacks the tensor '{}', which its config calls for", folder_, name);
  return *tensor;
}

const StoredTensor& Checkpoint::at(const std::string& name, std::initializer_list<DType> types,
                                   std::size_t rank) const {
  const StoredTensor& tensor = at(name);
  if (std::ranges::count(types, tensor.dtype) == 0) expected(name, join(types, " or "));
  if (tensor.shape.size() != rank) expected(name, text("{} axes", rank));
  return tensor;
}

const StoredTensor& Checkpoint::at(const std::string& name, std::initializer_list<DType> types,
                                   const Extents& shape) const {
  if (at(name).shape != shape) expected(name, text("the shape {}", shape));
  return at(name, types, shape.size());
}

const StoredTensor& Checkpoint::floats(const std::string& name, const Extents& shape) const {
  return at(name, {DType::f32, DType::f16, DType::bf16, DType::f64}, shape);
}

Checkpoint Checkpoint::closed() const {
  Checkpoint result = *this;
  for (auto& [name, tensor] : result.tensors_) tensor.file.reset();
  return result;
}

void Checkpoint::expected(const std::string& name, const std::string& wanted) const {
  fail<ModelError>("the tensor '{}' of '{}' is {}{}, but the config calls for {}", name, folder_,
                   at(name).dtype, at(name).shape, wanted);
}

}  // namespace ingot::llm
