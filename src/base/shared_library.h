#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace ingot {

/// A vendor's library, loaded at run time and never unloaded.
class SharedLibrary {
 public:
  /// Opens one of `names`: a copy that the process already has, or else one in a folder given to
  /// `add_library_folder` or listed in INGOT_LIBRARY_PATH, or else one that the system's loader finds.
  static std::optional<SharedLibrary> find(const std::vector<std::string>& names);

  /// Null if the library lacks the symbol.
  void* find_symbol(const char* name) const;
  /// Throws a DeviceError if the library lacks the symbol.
  void* symbol(const char* name) const;
  const std::string& name() const { return name_; }
  /// Where it was loaded from.
  std::filesystem::path file() const;

 private:
  SharedLibrary(void* handle, std::string name) : handle_(handle), name_(std::move(name)) {}

  void* handle_;
  std::string name_;
};

}  // namespace ingot
