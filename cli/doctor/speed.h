#pragma once

#include "ingot/options.h"

namespace ingot::cli {

/// Times the main kinds of kernel on the GPU that `options` names, and prints a row for each: Ingot's time,
/// its share of the chip's peak, and the time of the vendor's library where Ingot can call one.
void print_speeds(Options options);

}  // namespace ingot::cli
