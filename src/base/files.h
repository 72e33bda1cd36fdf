#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>

#include "ingot/files.h"

namespace ingot {

/// A regular file open for reading. Failures throw a FileError that names it.
class InputFile {
 public:
  explicit InputFile(const std::filesystem::path& path);
  InputFile(const InputFile&) = delete;
  InputFile& operator=(const InputFile&) = delete;
  ~InputFile();

  std::int64_t size() const { return size_; }
  /// Fills `destination` from `offset` on. Safe from many threads.
  void read(std::int64_t offset, std::span<std::byte> destination) const;
  /// The same, on OpenMP's threads.
  void read_in_parallel(std::int64_t offset, std::span<std::byte> destination) const;
  /// The whole file, mapped until this object is destroyed.
  std::span<const std::byte> map();

 private:
  std::filesystem::path path_;
  int descriptor_ = -1;
  std::int64_t size_ = 0;
  void* mapping_ = nullptr;
};

/// INGOT_CACHE_DIR, or else "ingot" in the user's cache folder.
std::filesystem::path cache_folder();

}  // namespace ingot
