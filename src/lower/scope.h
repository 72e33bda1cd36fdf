#pragma once

#include <functional>
#include <optional>
#include <string>
#include <unordered_map>
#include <variant>
#include <vector>

#include "ir/builder.h"
#include "lower/lower.h"

namespace ingot::lowering {

/// An ONNX sequence. Its length is settled while lowering.
struct Sequence {
  std::vector<Value> items;
};

/// What a name in a model stands for: nothing (an empty optional), a tensor or a sequence.
using Operand = std::variant<std::monostate, Value, Sequence>;

/// Appends the operand's tensors to `values`.
Port flatten(const Operand& operand, std::vector<Value>& values);
/// The reverse: takes the operand's tensors from the front of `values`.
Operand unflatten(const Port& port, std::span<const Value>& values);

/// Thrown just after emitting a node that binds symbols, when there are no samples for them. `lower` then
/// returns the graph so far.
struct NeedsRun {};

/// Thrown, before anything is emitted, when a node in a subgraph needs to bind symbols, which only the
/// outermost graph can do. Whoever made the subgraph catches it, and steers that work from the host.
struct NeedsHost {};

/// What all the scopes of one call of `lower` share.
struct Session {
  const Model& model;
  const Options& options;
  const LoweringRequest& request;
  /// The outermost graph.
  Graph& graph;
  /// How many symbols there were before lowering.
  int given_symbols = 0;
  /// Set once a guess has stood in for a sample. A failure after that may be the guess's fault, so `lower`
  /// returns the graph so far instead.
  bool has_guessed = false;
  /// The symbols that each value read so far is bound to.
  std::unordered_map<Value, std::vector<Dim>> reads;
  /// The graph's inputs that have a Tie.
  std::vector<Value> tied;
  /// How many random operators have been lowered.
  std::uint64_t random_streams = 0;

  /// What a run has seen for this symbol, which may be one that is yet to be added.
  std::optional<std::int64_t> observed(int symbol) const;
};

struct NeededNode {
  const ModelNode* node;
  /// Which of its outputs something reads.
  std::vector<bool> outputs;
};

/// The nodes that the `wanted` values depend on, in the graph's order.
std::vector<NeededNode> needed_nodes(const ModelGraph& graph, const std::vector<std::string>& wanted);
std::vector<std::string> output_names(const ModelGraph& graph);

/// The names of one graph of a model. Names that it lacks are looked up in the scopes around it.
class Scope {
 public:
  /// Gives the value that stands, in a subgraph, for one of the graph around it.
  using Capture = std::function<Value(Value outer)>;

  /// The outermost scope.
  Scope(Session& session, Builder& builder) : session_(session), builder_(builder) {}
  /// A scope whose nodes go inline, into the builder of `outer`.
  explicit Scope(Scope* outer) : Scope(outer, outer->builder_, nullptr) {}
  /// A scope whose nodes go into another builder. `capture` is called once for each outer value that they
  /// read, but for Constant and Sizes nodes, which are copied.
  Scope(Scope* outer, Builder& builder, Capture capture)
      : session_(outer->session_), builder_(builder), outer_(outer), capture_(std::move(capture)) {}

  /// Lowers the nodes that the graph's outputs need, given one operand for each of its inputs, and returns
  /// the outputs. A scope serves one call. The builder's origin is left as it was.
  std::vector<Operand> lower(const ModelGraph& graph, std::vector<Operand> inputs);
  /// The same, for any of the graph's values.
  std::vector<Operand> lower(const ModelGraph& graph, std::vector<Operand> inputs,
                             const std::vector<std::string>& wanted);

  /// Throws a ModelError if no scope defines the name.
  const Operand& find(const std::string& name);

  Session& session() const { return session_; }
  Builder& builder() const { return builder_; }
  /// False in a subgraph: see NeedsHost.
  bool can_bind_symbols() const { return &builder_.graph() == &session_.graph; }

 private:
  void lower_node(const ModelNode& node, const std::vector<bool>& wanted);
  Value captured(Value outer);

  Session& session_;
  Builder& builder_;
  Scope* outer_ = nullptr;
  Capture capture_;
  const ModelGraph* graph_ = nullptr;
  std::unordered_map<std::string, Operand> operands_;
  std::unordered_map<Value, Value> captures_;
};

}  // namespace ingot::lowering
