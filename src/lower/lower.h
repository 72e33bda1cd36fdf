#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "ingot/model.h"
#include "ingot/options.h"
#include "ir/graph.h"

namespace ingot {

/// How a model's input or output maps to consecutive inputs or outputs of the graph.
struct Port {
  enum class Kind : std::uint8_t { none, tensor, sequence };
  Kind kind = Kind::tensor;
  /// The number of tensors: 0 for an empty optional, 1 for a tensor, or a sequence's length.
  int count = 1;
  bool operator==(const Port&) const = default;
};

/// An output whose buffer is the memory of an input.
struct Tie {
  /// Their numbers in the model.
  int input = 0;
  int output = 0;
};

struct LoweringRequest {
  /// One for each of the model's inputs.
  std::vector<Port> ports;
  /// The graph's inputs, whose free sizes are symbols of `symbols`.
  std::vector<TensorType> types;
  std::shared_ptr<Symbols> symbols;
  /// Samples for the symbols that are read from data, in the order that lowering adds them, as far as a run
  /// has seen.
  std::vector<std::int64_t> observed;
  std::vector<Tie> ties;
  /// See `Target::takes_recurrent`. Without it, every recurrent layer becomes a Loop.
  std::function<bool(const op::Recurrent&, const TensorType& state)> takes_recurrent;
  /// Whether more gathers cost less than storing a value between them, as on a GPU.
  bool prefers_gathers = false;
};

struct Lowered {
  std::shared_ptr<Graph> graph;
  /// One for each output.
  std::vector<Port> ports;
  /// False if lowering stopped at a read of data that `observed` did not reach and no guess could stand in
  /// for. The graph then has no outputs and ends with that read: run it, and lower again with what it bound.
  bool is_complete = true;
};

/// Throws one UnsupportedError that lists every operator, in subgraphs too, that has no lowering.
void require_supported(const Model& model, const Options& options);

/// Whether the model has an operator that writes part of a tensor, so that a Tie can change its plan.
bool has_partial_writes(const Model& model);

/// Lowers the nodes that the outputs need, honouring `options.outputs` and `options.io_types`. The graph is
/// tidy. Errors name the model, the node and its operator.
Lowered lower(const Model& model, const Options& options, const LoweringRequest& request);

}  // namespace ingot
