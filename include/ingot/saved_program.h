#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

#include "ingot/program.h"

namespace ingot {

/// What a saved program holds, to look at or change before it is loaded.
struct SavedProgram {
  /// Plans, tuning results and code objects. They spare `load` its work, and may be absent.
  struct Compiled;

  /// After quantization.
  Model model;
  Options options;
  std::shared_ptr<const Compiled> compiled;
};

/// Whether the file begins as a saved program does. Throws a FileError if it cannot be read.
bool is_saved_program(const std::filesystem::path& file);
SavedProgram read_saved_program(const std::filesystem::path& file);
SavedProgram parse_saved_program(std::string_view bytes);
/// What `program.save` would write.
SavedProgram contents_of(const Program& program);

/// The bytes of the file, which equal contents always share.
std::string serialize(const SavedProgram& saved);
/// Compiles the model again. Of the options, `target`, `device` and `seed` may have been changed.
Program load(SavedProgram saved);

}  // namespace ingot
