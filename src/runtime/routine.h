#pragma once

#include <limits>
#include <memory>
#include <optional>
#include <vector>

#include "compiler/plan.h"
#include "runtime/queue.h"

namespace ingot::runtime {

class PlanCache;

/// A model's inputs or outputs.
struct Values {
  std::vector<Port> ports;
  std::vector<Tensor> tensors;
};

/// A loop that a request has run from the host, kept in case the request starts again under another plan.
struct FinishedLoop {
  const PlanCache* body;
  std::vector<std::int64_t> bindings_before;
  Values results;
};

/// A compiled plan, with the plans of its host loops' bodies.
struct Plan : compiler::Plan {
  /// Counts the lowerings of its Program.
  std::int64_t number = 0;
  /// One for each host task.
  std::vector<std::shared_ptr<PlanCache>> bodies;
};

/// One attempt to run a plan.
struct Attempt {
  const Plan& plan;
  Queue& queue;
  /// A value for every symbol. Those from `bound` on are only samples so far.
  std::vector<std::int64_t> bindings;
  int bound = 0;
  std::vector<FinishedLoop>& finished_loops;
};

/// Whether every guard holds that reads a symbol from `first` on, and none past `bindings`.
bool guards_hold(std::span<const std::pair<int, Guard>> guards, int first, Bindings bindings);

/// Where a routine's caller would like its outputs.
struct Destinations {
  /// By output, if any. One that is undefined or does not fit is passed over.
  std::span<const Tensor> tensors;
  /// Whether these are the results of the whole request.
  bool are_final = false;
  /// The outputs from this one on stay in the target's memory even so.
  std::size_t first_kept = std::numeric_limits<std::size_t>::max();
  /// For a PlanCache.
  std::span<const Tie> ties;
};

/// Runs the routine on tensors of any strides and memory. Its outputs may be anywhere too, and may share
/// memory with inputs, constants or each other. Gives nothing if data that it read fails a guard;
/// `attempt.bound` then covers that data.
std::optional<std::vector<Tensor>> run(const compiler::Routine& routine, std::span<const Tensor> inputs,
                                       const Destinations& destinations, Attempt& attempt);

/// Runs a HostTask on its HostCall's operands.
Values run_host_loop(const op::HostTask& task, PlanCache& body, std::span<const Tensor> operands,
                     Queue& queue);

}  // namespace ingot::runtime
