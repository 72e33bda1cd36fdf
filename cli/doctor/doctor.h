#pragma once

#include <string>

#include "../commands.h"

namespace ingot::cli {

/// Prints a report on the GPU of `options.target`, or on those of every platform if it is "auto". Whatever
/// touches a driver runs in a child process. Passes if there was a GPU and all of it did. With `speed`
/// it also times the main kernels.
Result doctor(const Options& options, bool speed, const char* version);

/// One of those children. Returns whether its part passed.
bool doctor_part(const Options& options, const std::string& part);

}  // namespace ingot::cli
