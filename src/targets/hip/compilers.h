#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "targets/hip/chips.h"

namespace ingot::hip {

/// A copy of hiprtc or of clang that the machine has, which may or may not know a chip.
struct Compiler {
  /// libhiprtc, or else clang and AMD's device library.
  std::vector<std::filesystem::path> files;
  /// For hiprtc: whether to go without its own header, which takes a third of the time. Not all can.
  bool is_bare = false;

  bool is_hiprtc() const { return files.size() == 1; }
  /// For `compile_by_command`.
  std::vector<std::string> command(const KnownChip& chip) const;
  /// Names its files, tells them from other versions at the same place, and gives its flags.
  std::string identity(const KnownChip& chip) const;
};

/// In order of preference: hiprtc, ROCm's own clang, and then those on PATH.
std::vector<Compiler> installed_compilers();

}  // namespace ingot::hip
