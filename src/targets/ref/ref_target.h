#pragma once

#include "compiler/target.h"

namespace ingot {

/// Runs graphs as they were lowered, node by node, through ref::evaluate. It ignores the precision.
std::unique_ptr<Target> make_ref_target(Counters& counters);

}  // namespace ingot
