#pragma once

#include "ingot/program.h"

namespace ingot {
namespace runtime {
struct SavedProgram;
}

/// As `read_onnx`. A model that is meant for the CPU never has all its weights in memory: see `Spool`.
Model read_onnx_for(const std::filesystem::path& file, const std::string& target);

/// As `load`, for a file that has been decoded, and whose options may have been changed.
Program restore(runtime::SavedProgram saved, const std::optional<std::string>& target = {},
                std::optional<int> device = {});

}  // namespace ingot
