#pragma once

#include "arguments.h"

namespace ingot::cli {

void run(const Arguments& arguments);
void perf(const Arguments& arguments);
/// False if an output differs from that of the target `ref` by more than the tolerance.
bool verify(const Arguments& arguments);

/// Shows a target's device and settings, or every target's if it is "auto".
void info(const Arguments& arguments);

/// Looks for NVRTC, cuDNN and oneDNN in the Python or conda environment that the command is installed in.
void add_installed_library_folders();

}  // namespace ingot::cli
