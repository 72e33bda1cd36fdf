// Reads the tables that ONNX Runtime's and TensorRT's calibrators write.
#pragma once

#include <filesystem>
#include <map>
#include <string>

namespace ingot::ort {

/// The largest magnitude of each tensor, by name.
using Ranges = std::map<std::string, double>;

/// Tells the format from the contents. Throws a FileError or an OptionError.
Ranges read_calibration_table(const std::filesystem::path& file);

}  // namespace ingot::ort
