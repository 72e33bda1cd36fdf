#pragma once

#include "ingot/model.h"

namespace ingot {

/// As `read_onnx`. A model that is meant for the CPU never has all its weights in memory: see `Spool`.
Model read_onnx_for(const std::filesystem::path& file, const std::string& target);

}  // namespace ingot
