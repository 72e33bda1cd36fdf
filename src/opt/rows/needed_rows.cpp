// A classifier reads one token of its last layer, and a prompt's logits are wanted for its last token alone.
// Products, attention, norms and functions treat rows apart, so a slice of their rows can be taken before
// them instead. A backward pass finds the nodes that are read only through one such slice, and a forward pass
// narrows those that spare a product some rows.
#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <utility>
#include <variant>
#include <vector>

#include "opt/attention/parts.h"
#include "opt/match.h"
#include "opt/passes.h"

namespace ingot::opt {
namespace {

/// A run of positions on one axis that is not the last.
struct Rows {
  int axis = 0;
  Dim start;
  Dim count;
  bool operator==(const Rows&) const = default;
};

std::optional<Rows> rows_taken_by(const Node& node) {
  const auto* slice = node.as<op::Slice>();
  if (slice == nullptr) return std::nullopt;
  const Value x = node.inputs[0];
  std::optional<Rows> rows;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (slice->steps[axis] != 1) return std::nullopt;
    if (slice->shape[axis] == x.dim(axis)) continue;
    if (rows || axis == x.rank() - 1) return std::nullopt;
    rows = {axis, slice->starts[axis], slice->shape[axis]};
  }
  if (!rows) return std::nullopt;
  // Among several sequences a slice costs the product its dense operand, and so has to save more.
  const bool stays_dense = product(std::span(x.shape()).first(rows->axis)) == 1;
  return 16 * rows->count.sample() <= (stays_dense ? 15 : 8) * x.dim(rows->axis).sample() ? rows
                                                                                          : std::nullopt;
}

/// The axis of a view's operand that is the view's `axis`, unless that is its last.
std::optional<int> axis_before_view(const Node& view, int axis) {
  std::optional<int> before;
  if (const auto* transpose = view.as<op::Transpose>()) before = transpose->permutation[axis];
  if (view.as<op::Reshape>()) {
    for (const AxisGroup& group : reshape_groups(view.inputs[0].shape(), view.types[0].shape)) {
      if (group.to == std::vector{axis} && group.from.size() == 1) before = group.from[0];
    }
  }
  return before == view.inputs[0].rank() - 1 ? std::nullopt : before;
}

/// For each of its first operands that the node reads only at some rows, those rows. Nothing that can fault
/// is narrowed, since a fault in another row must still be raised.
std::vector<Rows> operand_rows(const Node& node, const Rows& wanted) {
  if (node.is_constant) return {};
  if (is_view(node.op)) {
    const std::optional<int> axis = axis_before_view(node, wanted.axis);
    return axis ? std::vector{Rows{*axis, wanted.start, wanted.count}} : std::vector<Rows>();
  }
  if (node.as<op::MatMul>()) return std::vector(node.inputs[1].rank() == 2 ? 1 : 0, wanted);
  if (const auto* norm = node.as<op::Normalize>())
    return std::vector(std::ranges::count(norm->axes, wanted.axis) == 0 ? 1 : 0, wanted);
  const auto* concat = node.as<op::Concat>();
  const bool is_function = node.as<op::Cast>() || node.as<op::Quantize>() || node.as<op::Dequantize>() ||
                           (node.as<op::Elementwise>() && is_float(node.inputs.back().dtype())) ||
                           (concat != nullptr && concat->axis != wanted.axis);
  return std::vector(is_function ? node.inputs.size() : 0, wanted);
}

/// An attention of only some queries, or null. They are all still made, by the product that makes the keys.
Value of_queries(Builder& b, Value attention, const Rows& rows) {
  AttentionParts parts(attention);
  if (rows.axis != 2 || !parts.op.function.values.empty()) return {};
  parts.operands[0] = b.slice(parts.operands[0], 2, rows.start, rows.count);
  if (parts.extras.mask) parts.extras.mask = b.slice(*parts.extras.mask, 2, rows.start, rows.count);
  if (parts.op.causal_offset) *parts.op.causal_offset += rows.start;
  return parts.emit(b);
}

/// For each node, the rows that all its readers are content with. Nothing stands for all of them.
std::vector<std::optional<Rows>> needed_rows(const Graph& graph) {
  std::vector<std::optional<Rows>> needed(graph.nodes().size());
  std::vector<bool> is_read(needed.size());
  const auto read = [&](Value value, const std::optional<Rows>& rows) {
    const int id = value.node->id;
    needed[id] = !is_read[id] || needed[id] == rows ? rows : std::nullopt;
    is_read[id] = true;
  };
  for (const Value& output : graph.outputs()) read(output, std::nullopt);
  for (auto entry = graph.nodes().rbegin(); entry != graph.nodes().rend(); ++entry) {
    const Node& node = **entry;
    const std::optional<Rows>& own = needed[node.id];
    const std::vector<Rows> narrowed = own ? operand_rows(node, *own) : std::vector<Rows>();
    for (std::size_t i = 0; i < node.inputs.size(); ++i)
      read(node.inputs[i], i < narrowed.size() ? narrowed[i] : rows_taken_by(node));
  }
  return needed;
}

}  // namespace

bool drop_unread_rows(Graph& graph) {
  const std::vector<std::optional<Rows>> needed = needed_rows(graph);
  Builder b(graph);
  std::vector<Value> narrowed(needed.size());
  const auto is_narrowed = [&](Value value) { return static_cast<bool>(narrowed[value.node->id]); };
  std::vector<Node*> slices;
  for (std::size_t id = 0; id < needed.size(); ++id) {
    Node& node = *graph.nodes()[id];
    if (node.as<op::Slice>() && is_narrowed(node.inputs[0])) slices.push_back(&node);
    const std::optional<Rows>& rows = needed[id];
    if (!rows) continue;
    b.set_origin(node.origin);
    if (node.as<op::Attention>()) narrowed[id] = of_queries(b, node.result(), *rows);
    const std::vector<Rows> read = operand_rows(node, *rows);
    if (read.empty() || (!node.as<op::MatMul>() && std::ranges::none_of(node.inputs, is_narrowed))) continue;
    std::vector<Value> operands = node.inputs;
    for (std::size_t i = 0; i < read.size(); ++i) {
      operands[i] = is_narrowed(operands[i]) ? narrowed[operands[i].node->id]
                                             : b.slice(operands[i], read[i].axis, rows->start, rows->count);
    }
    Op op = node.op;
    if (auto* reshape = std::get_if<op::Reshape>(&op)) reshape->shape[rows->axis] = rows->count;
    narrowed[id] = b.emit(std::move(op), std::move(operands));
  }
  for (Node* slice : slices) graph.replace(*slice, {narrowed[slice->inputs[0].node->id]});
  graph.tidy();
  return !slices.empty();
}

}  // namespace ingot::opt
