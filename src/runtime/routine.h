#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <variant>
#include <vector>

#include "lower/control/host_task.h"
#include "runtime/queue.h"

namespace ingot::runtime {

class PlanCache;
struct Routine;

/// The most elements that a tensor steering the control flow may have, for the host to work on it itself.
constexpr std::int64_t most_control_elements = 256;

namespace step {

/// A plain graph, compiled by the target.
struct Stage {
  std::shared_ptr<Executable> executable;
  std::vector<TensorType> types;
  /// For the last stage, which of the routine's outputs each result is. Otherwise empty.
  std::vector<int> output_numbers;
};

/// A little integer arithmetic that leads to a size or a condition, and so is wanted on the host.
struct HostMath {
  std::shared_ptr<Graph> graph;
};

struct Read {
  int first_symbol = 0;
};

struct Loop {
  std::shared_ptr<const Routine> body;
  int state_count = 0;
  std::vector<TensorType> scanned;
  /// Null, or GuardedIterations.
  std::shared_ptr<const Routine> block;
  int block_iterations = 0;
  bool block_counts_iterations = false;
};

struct Branch {
  std::shared_ptr<const Routine> if_true;
  std::shared_ptr<const Routine> if_false;
};

struct HostLoop {
  std::shared_ptr<const op::HostTask> task;
  std::shared_ptr<PlanCache> body;
  int first_symbol = 0;
  int symbol_count = 0;
};

}  // namespace step

struct Step {
  std::variant<step::Stage, step::HostMath, step::Read, step::Loop, step::Branch, step::HostLoop> action;
  /// Slot numbers.
  std::vector<int> inputs;
  std::vector<int> outputs;
  /// The slots that no later step reads.
  std::vector<int> released;
};

/// A graph as the runtime runs it: steps that pass tensors through numbered slots. The first slots hold the
/// inputs.
struct Routine {
  int slot_count = 0;
  std::vector<std::pair<int, Tensor>> constants;
  std::vector<Step> steps;
  std::vector<int> outputs;
  /// For each input, whether the target reads it.
  std::vector<bool> target_reads;
  /// True if the only step is a stage whose inputs and outputs are the routine's own.
  bool is_one_stage = false;
};

using BodyCache = std::function<std::shared_ptr<PlanCache>(const std::shared_ptr<const op::HostTask>&)>;

/// Splits a tidy graph at its reads, loops and branches, and has the target compile the stages between them.
/// That may record guards.
Routine build_routine(std::shared_ptr<const Graph> graph, Engine& engine, const BodyCache& body_cache);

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

/// One attempt to run a plan.
struct Attempt {
  Queue& queue;
  /// A value for every symbol. Those from `bound` on are only samples so far.
  std::vector<std::int64_t> bindings;
  int bound = 0;
  /// Sorted by the last symbol that each reads, which is given beside it.
  std::span<const std::pair<int, Guard>> guards;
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
};

/// Runs the routine on tensors of any strides and memory. Its outputs may be anywhere too, and may share
/// memory with inputs, constants or each other. Gives nothing if data that it read fails a guard;
/// `attempt.bound` then covers that data.
std::optional<std::vector<Tensor>> run(const Routine& routine, std::span<const Tensor> inputs,
                                       const Destinations& destinations, Attempt& attempt);

/// Runs a HostTask on its HostCall's operands.
Values run_host_loop(const op::HostTask& task, PlanCache& body, std::span<const Tensor> operands,
                     Queue& queue);

}  // namespace ingot::runtime
