#pragma once

#include <memory>
#include <string>
#include <vector>

#include "ir/ops.h"

namespace ingot {

struct Node;

/// One result of a node.
struct Value {
  Node* node = nullptr;
  int index = 0;

  explicit operator bool() const { return node != nullptr; }
  const TensorType& type() const;
  DType dtype() const { return type().dtype; }
  const Shape& shape() const { return type().shape; }
  int rank() const { return type().rank(); }
  /// A negative axis counts from the end.
  const Dim& dim(int axis) const { return shape().at(axis < 0 ? axis + rank() : axis); }
  /// The node's operator if it is an `O`, and otherwise null.
  template <class O>
  const O* as() const;
  /// Whether the node applies the elementwise function `fn`.
  bool is(Fn fn) const;
  Value input(int number) const;
  bool operator==(const Value&) const = default;
};

/// The name of the model's node that a primitive came from.
using Origin = std::shared_ptr<const std::string>;

struct Node {
  Op op;
  std::vector<Value> inputs;
  std::vector<TensorType> types;
  /// Never null.
  Origin origin;
  /// The position in the graph's `nodes()`.
  int id = 0;
  /// How many operands and graph outputs read this node. Exact after `Graph::tidy`, and an overestimate
  /// while dead nodes remain.
  int uses = 0;
  /// True if the results follow from constants alone, with no symbol involved.
  bool is_constant = false;
  /// What `Graph::replace` has put in this node's place.
  std::vector<Value> replacements;

  Value result(int index = 0) { return {this, index}; }
  template <class O>
  const O* as() const {
    return std::get_if<O>(&op);
  }
};

inline const TensorType& Value::type() const { return node->types[index]; }
inline Value Value::input(int number) const { return node->inputs.at(number); }

template <class O>
const O* Value::as() const {
  return node->as<O>();
}

inline bool Value::is(Fn fn) const {
  const auto* elementwise = as<op::Elementwise>();
  return elementwise != nullptr && elementwise->fn == fn;
}

/// A dataflow graph of primitives. It has no strides. Every size in it is the constant 0 or guarded to be
/// positive.
class Graph {
 public:
  /// Subgraphs and stages share their parent's symbols.
  explicit Graph(std::shared_ptr<Symbols> symbols = std::make_shared<Symbols>())
      : symbols_(std::move(symbols)) {}

  /// Appends a node as it is. Builder does this, and simplifies too.
  Node& add(Op op, std::vector<Value> inputs, Origin origin);
  Value add_input(TensorType type, std::string name);
  void set_outputs(std::vector<Value> outputs);

  /// Gives the users of `node` these values instead, of the same types. Users see them once `update_inputs`
  /// or `tidy` has reached them.
  void replace(Node& node, std::vector<Value> values);
  static void update_inputs(Node& node);

  /// Applies replacements, drops dead nodes, restores dependency order, renumbers, and counts uses. Inputs
  /// and nodes that bind symbols always stay, and the latter keep their order.
  void tidy();

  const std::vector<std::unique_ptr<Node>>& nodes() const { return nodes_; }
  const std::vector<Value>& inputs() const { return inputs_; }
  const std::vector<Value>& outputs() const { return outputs_; }
  const std::shared_ptr<Symbols>& symbols() const { return symbols_; }

 private:
  std::shared_ptr<Symbols> symbols_;
  std::vector<std::unique_ptr<Node>> nodes_;
  std::vector<Value> inputs_;
  std::vector<Value> outputs_;
};

/// Whether `op` is a ReadSizes or a HostCall.
bool binds_symbols(const Op& op);

/// The values of the graph's own Constant nodes, in order.
std::vector<Weight> weights_of(const Graph& graph);

/// The input that an op::Update works in.
Value updated_input(Value update);

/// Checks a tidy graph's order and types, and that nothing reads what an op::Update has overwritten. Throws
/// an InternalError that names the pass.
void verify(const Graph& graph, std::string_view after_pass);

/// One line for each node.
std::string to_string(const Graph& graph);
std::string to_string(const Value& value);

}  // namespace ingot

template <>
struct std::hash<ingot::Value> {
  std::size_t operator()(const ingot::Value& value) const noexcept {
    return reinterpret_cast<std::uintptr_t>(value.node) / alignof(ingot::Node) + value.index;
  }
};
