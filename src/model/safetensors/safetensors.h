#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "base/draft.h"
#include "base/files.h"
#include "ingot/tensor.h"
#include "weights/spool.h"

namespace ingot {

/// A tensor in a safetensors file, which it keeps open.
struct StoredTensor {
  DType dtype = DType::f32;
  Extents shape;
  std::shared_ptr<const InputFile> file;
  std::int64_t offset = 0;

  /// A copy on the heap.
  Tensor read() const;
  /// The spool's copy, which never is in memory all at once.
  Tensor read(Spool& spool) const { return spool.read(dtype, shape, *file, offset); }
};

using StoredTensors = std::map<std::string, StoredTensor>;

/// Reads and checks the header alone. Damage is a ModelError that names the file and the cause.
StoredTensors open_safetensors(const std::filesystem::path& file);

/// The tensors of a folder's `model.safetensors`, or else of the shards that its index lists.
StoredTensors open_safetensors_folder(const std::filesystem::path& folder);

/// A tensor that is only made when its turn to be written comes.
struct PendingTensor {
  std::string name;
  DType dtype = DType::f32;
  Extents shape;
  std::function<Tensor()> make;
};

/// The contents of a file with these tensors, marked as transformers wants.
ByteSource safetensors_of(std::vector<PendingTensor> tensors);

}  // namespace ingot
