#pragma once

#include "arguments.h"
#include "ingot/program.h"

namespace ingot::cli {

/// The input and the path that NAME=FILE gives. For anything else, null and all of it.
std::pair<const ValueInfo*, std::string> split_setting(const std::string& setting,
                                                       const std::vector<ValueInfo>& declared);

/// A request for a program with these inputs: from the files that `--input` names, and otherwise generated.
/// Prints where each came from. State is left out, unless the flags give its first value or it has a size
/// that must be chosen.
Inputs make_inputs(const std::vector<ValueInfo>& declared, const Arguments& arguments,
                   const Options& options);

}  // namespace ingot::cli
