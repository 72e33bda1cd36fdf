#pragma once

#include <optional>
#include <unordered_map>

#include "ir/graph.h"

namespace ingot {

/// Adds nodes to a graph. It reuses an equal node that it has added or been told of, and drops work that
/// changes nothing or that involves an empty tensor: no node that it adds, views aside, has an empty operand
/// or only empty results. Bad operands throw a ModelError. It must not be used across `Graph::tidy`.
class Builder {
 public:
  /// May give a simpler value for a new node with one result.
  using Folder = std::optional<Value> (*)(Builder& builder, const Node& node);

  explicit Builder(Graph& graph, Folder folder = nullptr) : graph_(graph), folder_(folder) {}

  Graph& graph() const { return graph_; }
  /// Names the nodes added from now on.
  void set_origin(Origin origin) { origin_ = std::move(origin); }
  const Origin& origin() const { return origin_; }

  std::vector<Value> emit_all(Op op, std::vector<Value> inputs);
  /// The first result.
  Value emit(Op op, std::vector<Value> inputs) { return emit_all(std::move(op), std::move(inputs)).at(0); }
  /// Offers an existing node for reuse. Returns an equal one that was known before, or else the node itself.
  Node& share(Node& node);

  Value constant(Weight value) { return emit(op::Constant{std::move(value)}, {}); }
  /// Of rank 0. An integer type takes an infinite value as the end of its range.
  Value scalar(DType dtype, double value);
  Value full(DType dtype, const Shape& shape, double value) { return broadcast(scalar(dtype, value), shape); }
  /// An int64 tensor of Dims; a Constant if they are static.
  Value sizes(std::vector<Dim> values, Shape shape);
  /// An int64 of rank 0.
  Value size(const Dim& value) { return sizes({value}, {}); }
  /// int64 of this shape, counting along `axis`.
  Value iota(const Shape& shape, int axis);

  /// Applies `fn`, after broadcasting the operands as NumPy does.
  Value map(Fn fn, std::vector<Value> operands);
  Value map(Fn fn, Value x) { return map(fn, std::vector{x}); }
  Value map(Fn fn, Value a, Value b) { return map(fn, std::vector{a, b}); }
  /// The number takes the other operand's type.
  Value map(Fn fn, Value a, double b) { return map(fn, a, scalar(a.dtype(), b)); }
  Value map(Fn fn, double a, Value b) { return map(fn, scalar(b.dtype(), a), b); }
  Value add(auto a, auto b) { return map(Fn::add, a, b); }
  Value sub(auto a, auto b) { return map(Fn::sub, a, b); }
  Value mul(auto a, auto b) { return map(Fn::mul, a, b); }
  Value div(auto a, auto b) { return map(Fn::div, a, b); }
  Value min(auto a, auto b) { return map(Fn::min, a, b); }
  Value max(auto a, auto b) { return map(Fn::max, a, b); }
  Value equal(auto a, auto b) { return map(Fn::equal, a, b); }
  Value less(auto a, auto b) { return map(Fn::less, a, b); }
  Value less_equal(auto a, auto b) { return map(Fn::less_equal, a, b); }
  Value select(Value condition, Value if_true, Value if_false) {
    return map(Fn::select, {condition, if_true, if_false});
  }
  Value cast(Value x, DType to, bool saturate = false) { return emit(op::Cast{to, saturate}, {x}); }

  Value reshape(Value x, Shape shape) { return emit(op::Reshape{std::move(shape)}, {x}); }
  Value transpose(Value x, std::vector<int> permutation) {
    return emit(op::Transpose{std::move(permutation)}, {x});
  }
  /// Moves one axis to another position. A negative one counts from the end.
  Value move_axis(Value x, int from, int to);
  /// Adds leading axes as needed.
  Value broadcast(Value x, const Shape& shape);
  Value slice(Value x, int axis, const Dim& start, const Dim& length, std::int64_t step = 1);
  Value concat(std::vector<Value> parts, int axis) { return emit(op::Concat{axis}, std::move(parts)); }
  /// `indices` must be in range: see `checked_index`.
  Value gather(Value data, Value indices, int axis) { return emit(op::Gather{axis}, {data, indices}); }
  /// Any integers -> int64 in [0, limit), with negative ones counted from the end.
  Value checked_index(Value indices, const Dim& limit) {
    return emit(op::CheckIndex{limit}, {cast(indices, DType::i64)});
  }

  /// The axes may come in any order, and stay with size 1.
  Value reduce(Combine combine, Value x, std::vector<int> axes);
  /// NumPy's matmul: vectors and broadcast batches are allowed. By default the result has a's type.
  Value matmul(Value a, Value b, std::optional<DType> result = std::nullopt);

 private:
  /// Results for a node that needs no computing, or else nothing.
  std::vector<Value> shortcut(const Node& node);
  std::vector<Value> without_empty_tensors(const Node& node);

  Graph& graph_;
  Folder folder_;
  Origin origin_;
  std::unordered_multimap<std::uint64_t, Node*> known_;
};

/// The shape that NumPy's rules broadcast these two to.
Shape broadcast_shapes(const Shape& a, const Shape& b);

/// Whether the value has no elements.
bool is_empty(Value value);

/// The one number that every element of a constant, or of a view of one, equals. Looks at small constants
/// only.
std::optional<double> uniform_value(Value value);

std::vector<int> inverse_permutation(const std::vector<int>& permutation);

}  // namespace ingot
