#pragma once

#include <string>

#include "ingot/options.h"

namespace ingot::cli {

/// Prints a report on the GPU of `options.target`, or on those of every platform if it is "auto". Whatever
/// touches a driver runs in a child process. Returns whether there was a GPU and all of it passed.
bool doctor(const Options& options, const char* version);

/// One of those children. Returns whether its part passed.
bool doctor_part(const Options& options, const std::string& part);

}  // namespace ingot::cli
