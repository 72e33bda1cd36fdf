#pragma once

#include <filesystem>
#include <initializer_list>
#include <string>
#include <vector>

#include "model/safetensors/safetensors.h"

namespace ingot::llm {

/// A folder's tensors, with errors that say which is missing or is not what its config calls for.
class Checkpoint {
 public:
  /// A name that starts with `root` is also looked for without it.
  Checkpoint(StoredTensors tensors, std::filesystem::path folder, std::string root = "");

  bool has(const std::string& name) const { return find(name) != nullptr; }
  /// What follows `prefix` in each name that starts with it.
  std::vector<std::string> names_after(const std::string& prefix) const;
  bool has_prefix(const std::string& prefix) const { return !names_after(prefix).empty(); }
  const StoredTensor& at(const std::string& name) const;
  /// One of these types, and of this rank.
  const StoredTensor& at(const std::string& name, std::initializer_list<DType> types, std::size_t rank) const;
  const StoredTensor& at(const std::string& name, std::initializer_list<DType> types,
                         const Extents& shape) const;
  /// Of 16 bits or more.
  const StoredTensor& floats(const std::string& name, const Extents& shape) const;

  /// The same names, types and shapes, without the files: nothing can be read from it.
  Checkpoint closed() const;

  /// Throws a ModelError: the tensor should have been `wanted`.
  [[noreturn]] void expected(const std::string& name, const std::string& wanted) const;

 private:
  const StoredTensor* find(const std::string& name) const;

  StoredTensors tensors_;
  std::filesystem::path folder_;
  std::string root_;
};

}  // namespace ingot::llm
