#pragma once

#include "overrides.h"

namespace ingot::ort {

/// The sets of nodes to compile, each as one program: as few as the nodes that Ingot lacks allow.
std::vector<std::vector<const OrtNode*>> partition(const OrtGraph* graph, const Overrides& overrides);

}  // namespace ingot::ort
