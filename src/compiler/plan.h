#pragma once

#include <memory>
#include <variant>
#include <vector>

#include "compiler/signature.h"
#include "compiler/target.h"
#include "lower/control/host_task.h"

namespace ingot::compiler {

class PlanForm;
struct Routine;

/// The most elements that a tensor steering the control flow may have, for the host to work on it itself.
constexpr std::int64_t most_control_elements = 256;

namespace step {

struct Stage {
  /// In `Plan::stages`.
  int number = 0;
};

/// A little integer arithmetic that leads to a size or a condition, and so is wanted on the host.
struct HostMath {
  std::shared_ptr<const Graph> graph;
};

/// Binds symbols to the sizes that a tensor holds.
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

/// A loop whose body has plans of its own, for whatever shapes each iteration brings.
struct HostLoop {
  /// In `Plan::host_tasks`.
  int number = 0;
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

/// An op::Update, by the numbers of a stage's tensors.
struct InPlace {
  int input = 0;
  /// -1 if a later Update of the same input gives the result.
  int output = -1;
  /// The outputs that are its undo log.
  int rows = 0;
  int replaced = 0;
};

/// A graph without control flow, compiled by the target.
struct Stage {
  std::shared_ptr<Executable> executable;
  std::vector<TensorType> types;
  /// For a routine's last stage, which of its outputs each result is. Otherwise empty.
  std::vector<int> output_numbers;
  /// In the order that they run.
  std::vector<InPlace> updates;
};

/// One lowering of a model, compiled. It serves every request that passes its guards.
struct Plan {
  /// The request that it was lowered for.
  Signature signature;
  std::vector<std::int64_t> observed;

  std::shared_ptr<Symbols> symbols;
  /// Sorted by the last symbol that each reads, which is given beside it.
  std::vector<std::pair<int, Guard>> guards;

  Routine routine;
  /// Of that routine and of those within it.
  std::vector<Stage> stages;
  std::vector<std::shared_ptr<const op::HostTask>> host_tasks;
  /// Shared with the plans that differ from this one only in their weights.
  std::shared_ptr<const PlanForm> form;

  /// False if it only reads data, for the next lowering to go on with.
  bool is_complete = true;
  /// Whether it has an op::Watch.
  bool is_watched = false;
  /// The routine's outputs may go on past these, with undo logs and the result of `watch_input_scale`.
  std::vector<Port> output_ports;
  std::vector<TensorType> output_types;
};

}  // namespace ingot::compiler
