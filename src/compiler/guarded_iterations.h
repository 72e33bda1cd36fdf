#pragma once

#include <memory>
#include <optional>

#include "ir/graph.h"

namespace ingot::compiler {

/// Several iterations of a loop as one plain graph, so that a device runs them without the host. It takes the
/// body's inputs, and gives (go, state..., scanned...) with one row for each iteration. Once `go` is false,
/// the remaining iterations keep the state, scan zeros and meet no fault.
struct GuardedIterations {
  std::shared_ptr<Graph> graph;
  int iterations = 0;
  /// Whether a last output says how many of them were taken.
  bool counts_iterations = false;
};

/// Nothing where the loop is short, its body is not plain, or idle iterations would cost more than they save.
/// `count_is_read` says whether anything reads the number of iterations that the loop takes.
std::optional<GuardedIterations> guarded_iterations(const Node& loop, bool count_is_read);

}  // namespace ingot::compiler
