#pragma once

#include <vector>

#include "schedule/fusion.h"

namespace ingot {

/// A Concat whose parts are consecutive parts of a longer one, so that it can live in that one's memory.
struct ContainedConcat {
  const Node* inner = nullptr;
  const Node* outer = nullptr;
  /// Along their axis.
  Dim start;
};

/// Each `outer` is contained in no other. The concats of a dense block all lie in its last.
std::vector<ContainedConcat> contained_concats(const Fusion& fusion);

}  // namespace ingot
