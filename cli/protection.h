#pragma once

#include <filesystem>
#include <string_view>
#include <vector>

#include "arguments.h"

namespace ingot::cli {

/// The files that a command reads, so that no flag replaces one under any name. Refusals are OptionErrors.
class UsedFiles {
 public:
  /// Also claims the files of -o, --export, --report and --dump.
  UsedFiles(const Arguments& arguments, const Model& model);

  /// Refuses a file that the command reads, or that another flag has claimed.
  void claim(std::string_view flag, const std::filesystem::path& file);

 private:
  void add_arrays(const std::filesystem::path& path, const std::vector<ValueInfo>& inputs);
  void claim_dumps(const std::filesystem::path& folder);

  std::vector<std::filesystem::path> read_;
  /// With no links in their paths, as they need not exist.
  std::vector<std::filesystem::path> claimed_;
};

}  // namespace ingot::cli
