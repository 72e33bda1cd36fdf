#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace ingot {

/// A new folder, removed with all that it holds when this is destroyed.
class TemporaryFolder {
 public:
  TemporaryFolder();
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder();

  std::filesystem::path path;
};

struct ProgramResult {
  /// Empty after a success, and otherwise how it ended: "ended with status 1", "was killed (Aborted)".
  std::string failure;
  /// What it wrote to its standard output and error.
  std::string output;
};

/// Runs a program to its end, without a shell. The first word is looked for on PATH unless it has a slash.
ProgramResult run_program(std::vector<std::string> words);

}  // namespace ingot
