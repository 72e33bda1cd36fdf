// A module as text, for people and for other programs.
#pragma once

#include <string>

#include "modules/module.h"

namespace ingot::mgx {

/// "transpose[permutation={1, 0}]"
std::string to_text(const Operation& op);
/// A line for each instruction, and then the modules that it holds. `more` are listed as further parameters.
std::string to_text(const Module& module, const Parameters& more = {});
/// In Graphviz's language. A brief node has only its operator's name.
std::string to_graphviz(const Module& module, bool is_brief);

// Source that builds the module again, as the program `p`. As in MIGraphX, generated numbers stand in for a
// parsed model's large weights.
std::string to_python(const Module& main);
std::string to_cpp(const Module& main);

}  // namespace ingot::mgx
