#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "ingot/model.h"
#include "ingot/options.h"

namespace ingot::cli {

/// The command line, as it was typed.
struct Arguments {
  std::string model;
  /// The options that are taken as typed; `options_for` adds the rest.
  Options options;
  std::string precision = "fp32";
  std::string tune = "quick";
  std::optional<std::string> replay;
  std::vector<std::string> kernels;
  std::vector<std::string> io_types;
  std::vector<std::string> shapes;
  std::vector<std::string> inputs;
  std::string dump_folder;
  std::uint64_t seed = 0;

  std::string save_folder;
  int runs = 100;
  std::optional<double> tolerance;
};

/// Throws an OptionError that names the flag.
Options options_for(const Arguments& arguments, const Model& model);

}  // namespace ingot::cli
