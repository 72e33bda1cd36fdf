#pragma once

#include <filesystem>
#include <vector>

namespace ingot {

/// Where a model's external data may lie. A model from a stranger must not read, and then give out as its
/// weights, any other file of the user's.
class DataFolder {
 public:
  /// For a model that came as bytes. With an empty path, no location resolves.
  static DataFolder given(const std::filesystem::path& folder);
  /// The file's own folder and, if the file is a link, the folders that it leads through.
  static DataFolder of_file(const std::filesystem::path& file);

  /// The file that a tensor's location names. Throws a ModelError if that is outside, by its text or by its
  /// links.
  std::filesystem::path resolve(const std::string& location) const;

 private:
  /// Locations are relative to the first, or else to the last.
  std::vector<std::filesystem::path> folders_;
  /// With no links in their paths.
  std::vector<std::filesystem::path> allowed_;
};

}  // namespace ingot
