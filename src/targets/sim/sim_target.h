#pragma once

#include "compiler/target.h"

namespace ingot {

/// The GPU simulator, for tests: it runs the portable kernels' own text on the host, and turns their mistakes
/// into errors. `options.target` is "sim", with waves of 32 and tensor cores; "sim:64", with waves of 64 and
/// none; or an AMD chip, such as "sim:gfx942".
std::unique_ptr<Target> make_sim_target(const Options& options, Counters& counters);

}  // namespace ingot
