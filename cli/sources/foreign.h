#pragma once

#include <filesystem>
#include <string>

namespace ingot::cli {

/// The file that holds a model. Python reads a .pt2 file into one that lasts as long as this does, and
/// downloads OWNER/REPOSITORY/FILE.onnx from the Hugging Face hub. Any other name is a file already.
class ModelFile {
 public:
  explicit ModelFile(const std::string& name);
  ModelFile(const ModelFile&) = delete;
  ModelFile& operator=(const ModelFile&) = delete;
  ~ModelFile();

  const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
  std::filesystem::path scratch_;
};

}  // namespace ingot::cli
