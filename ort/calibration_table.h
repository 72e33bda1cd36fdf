// Quantizing from the tables that ONNX Runtime's and TensorRT's calibrators write.
#pragma once

#include "ingot/model.h"
#include "ingot/options.h"

namespace ingot::ort {

/// The largest magnitude of each tensor, by name.
using Ranges = std::map<std::string, double>;

/// Tells the format from the contents. Throws a FileError or an OptionError.
Ranges read_calibration_table(const std::filesystem::path& file);

/// Rounds the operands of each layer whose inputs have ranges to `options.precision`, symmetrically. The
/// other layers are added to `options.keep_float`.
void quantize_from_ranges(Model& model, Options& options, const Ranges& ranges);

}  // namespace ingot::ort
