#pragma once

#include <map>

#include "ingot/options.h"

namespace ingot::ort {

using Entries = std::map<std::string, std::string>;

/// What a session asks of the provider.
struct Settings {
  /// With no shapes, as those differ from one subgraph to the next.
  Options options;
  /// By the name of an input or of a symbol.
  std::map<std::string, Extents> shapes;
  /// Whether ONNX Runtime hands over, and expects, tensors in the GPU's memory.
  bool device_io = false;
  /// Whether ONNX Runtime may free its copy of the weights, which hides any that the session replaces.
  bool drop_initializers = false;
  std::filesystem::path calibration_table;
  /// Where saved programs are kept between sessions. Empty for nowhere.
  std::filesystem::path cache_dir;
  bool force_recompile = false;
  /// The keys and variables that are accepted but have no effect.
  std::vector<std::string> ignored;
};

/// From the provider's options, and then the ORT_MIGRAPHX_ variables. Throws an OptionError.
Settings read_settings(const Entries& entries);

}  // namespace ingot::ort
