#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "ingot/model.h"
#include "ingot/options.h"

namespace ingot::cli {

/// The flags of migraphx-driver, other than its names for Ingot's own.
struct DriverFlags {
  /// From --gpu, --cpu and --ref, and from --fp16 and the like.
  std::vector<std::string> targets;
  std::vector<std::string> precisions;
  /// Each is a run of "@name" and the words that belong to it.
  std::vector<std::string> input_dims;
  std::vector<std::string> dim_params;
  std::vector<std::string> load_args;
  std::optional<std::int64_t> batch;
  bool is_tensorflow = false;
  bool exhaustive_tune = false;
  bool offload_copy = false;
  std::optional<double> atol;
  std::optional<double> rtol;
  std::optional<double> rms_tol;
};

/// The command line, as it was typed.
struct Arguments {
  std::string model;
  /// From Ingot's own flags; `options_for` adds the driver's, and tells inputs from symbols.
  Options options;
  /// The names of the options that those flags set.
  std::set<std::string> given;
  std::vector<std::string> calibration;
  std::optional<double> max_error;
  /// Those of the given flags that a saved program has already settled.
  std::vector<std::string> compile_flags;
  DriverFlags driver;

  std::vector<std::string> inputs;
  std::vector<std::string> zeros;
  std::vector<std::string> ones;

  bool is_brief = false;
  std::string program_file;
  std::string export_file;
  std::string save_folder;
  std::string report_file;
  int runs = 100;
  std::optional<double> tolerance;
  bool skips_bisecting = false;
};

/// All of these throw an OptionError that names the flag.
std::optional<std::string> chosen_target(const Arguments& arguments);
/// `stored` is the device unless the flags choose one. --gpu takes 0 to mean any, as the target auto does.
int chosen_device(const Arguments& arguments, int stored);
Options options_for(const Arguments& arguments, const std::vector<ValueInfo>& inputs);
/// NAME=FILE or FILE, from --input and --load-arg.
std::vector<std::string> input_settings(const Arguments& arguments);

}  // namespace ingot::cli
