#pragma once

#include "compiler/target.h"

namespace ingot {

/// The name itself, or for "auto" that of the best target with a device. It starts nothing on a GPU.
std::string resolved_target(const std::string& name);

/// The target that `options.target` names. The options and the counters must outlive it. Throws an
/// OptionError for an unknown name, and a DeviceError for a device that is absent.
std::unique_ptr<Target> open_target(const Options& options, Counters& counters);

}  // namespace ingot
