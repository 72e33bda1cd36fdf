#pragma once

#include <memory>
#include <vector>

#include "compiler/target.h"

namespace ingot {

std::unique_ptr<Target> make_cpu_target(const Options& options, Counters& counters);

namespace cpu {

struct Routines;

/// The sets of SIMD routines that this processor can run, fastest first.
std::vector<const Routines*> usable_routines();

/// The target, with a chosen set of routines.
std::unique_ptr<Target> make_target(const Options& options, Counters& counters, const Routines& routines);

}  // namespace cpu
}  // namespace ingot
