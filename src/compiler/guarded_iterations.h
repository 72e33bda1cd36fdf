#pragma once

#include <memory>
#include <optional>

#include "ir/graph.h"

namespace ingot::runtime {

/// Several turns of a loop as one plain graph, so that a device runs them without the host. It takes the
/// body's inputs, and gives (go, state..., scanned...) with one row for each turn. Once `go` is false, the
/// remaining turns keep the state, scan zeros and meet no fault.
struct GuardedTurns {
  std::shared_ptr<Graph> graph;
  int turns = 0;
  /// Whether a last output says how many of them were taken.
  bool counts_turns = false;
};

/// Nothing where the loop is short, its body is not plain, or idle turns would cost more than they save.
/// `count_is_read` says whether anything reads the number of turns that the loop takes.
std::optional<GuardedTurns> guarded_turns(const Node& loop, bool count_is_read);

}  // namespace ingot::runtime
