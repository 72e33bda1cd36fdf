#pragma once

#include <filesystem>
#include <optional>
#include <set>
#include <string>
#include <string_view>

#include "base/files.h"
#include "ingot/tensor.h"
#include "model/data_folder.h"
#include "weights/spool.h"

namespace ingot {

/// Decodes the tensors of one ONNX model into memory of their own.
class TensorReader {
 public:
  /// `file`, if not null, is the mapped file that the messages lie in.
  TensorReader(InputFile* file, DataFolder data_folder, Spool* spool = nullptr)
      : file_(file), data_folder_(std::move(data_folder)), spool_(spool) {}

  /// From a TensorProto.
  NamedTensor read(std::string_view message) { return read(message, nullptr); }
  /// The same, with the elements in the spool if there is one.
  NamedTensor read_initializer(std::string_view message) {
    NamedTensor named = read(message, spool_);
    if (spool_ != nullptr) spool_->take(named.tensor);
    return named;
  }
  /// From a SparseTensorProto.
  NamedTensor read_sparse(std::string_view message);

  /// Those that external data has come from.
  const std::set<std::filesystem::path>& data_files() const { return data_files_; }

 private:
  struct Fields;
  NamedTensor read(std::string_view message, Spool* spool);
  Tensor decode(const Fields& fields, DType dtype);
  Tensor inline_bytes(std::string_view raw, DType dtype, const Extents& shape, Spool* spool);
  Tensor external_bytes(const Fields& fields, DType dtype, const Extents& shape);

  InputFile* file_;
  DataFolder data_folder_;
  Spool* spool_;
  /// Only the last file stays open, as a model may have one for each of thousands of tensors.
  std::optional<InputFile> data_file_;
  std::string data_location_;
  std::filesystem::path data_path_;
  std::set<std::filesystem::path> data_files_;
  /// Bytes that sparse tensors may still expand to, beyond a multiple of what they store.
  std::int64_t sparse_allowance_ = 256 << 20;
};

}  // namespace ingot
