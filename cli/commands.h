#pragma once

#include "arguments.h"
#include "json.h"

/// Each command prints its lines for people, and returns the same facts for --json.
namespace ingot::cli {

struct Result {
  Json::Fields fields;
  bool passed = true;
};

Result read_command(const Arguments& arguments);
Result params_command(const Arguments& arguments);
Result onnx_command(const Arguments& arguments);
/// Shows a target's device and settings, or every target's if none is named.
Result info_command(const Arguments& arguments);

Result compile_command(const Arguments& arguments);
Result run_command(const Arguments& arguments);
Result time_command(const Arguments& arguments);
Result perf_command(const Arguments& arguments);
/// Does not pass if an output differs from that of the target `ref` by more than the tolerance.
Result verify_command(const Arguments& arguments);

}  // namespace ingot::cli
