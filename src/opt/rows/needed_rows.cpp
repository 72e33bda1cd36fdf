// A classifier reads one token of its last layer, and a prompt's logits are wanted for its last token alone.
// Products, norms and functions treat rows apart, so a slice of their rows can be taken before them instead.
// A backward pass finds the nodes that are read only through one such slice, and a forward pass narrows those
// that spare a product some rows.
#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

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
  // A slice that keeps most rows would cost the product its dense operand, and save little.
  return rows && 2 * rows->count.sample() <= x.dim(rows->axis).sample() ? rows : std::nullopt;
}

/// How many of its first operands the node reads only at the rows that are wanted of it. Nothing that can
/// fault is narrowed, since a fault in another row must still be raised.
std::size_t row_operands(const Node& node, int axis) {
  if (node.is_constant) return 0;
  if (node.as<op::MatMul>()) return node.inputs[1].rank() == 2 ? 1 : 0;
  if (const auto* norm = node.as<op::Normalize>()) return std::ranges::count(norm->axes, axis) == 0 ? 1 : 0;
  const bool is_function = node.as<op::Cast>() || node.as<op::Quantize>() || node.as<op::Dequantize>() ||
                           (node.as<op::Elementwise>() && is_float(node.inputs.back().dtype()));
  return is_function ? node.inputs.size() : 0;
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
    const std::size_t narrowed = own ? row_operands(node, own->axis) : 0;
    for (std::size_t i = 0; i < node.inputs.size(); ++i)
      read(node.inputs[i], i < narrowed ? own : rows_taken_by(node));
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
    const std::size_t count = row_operands(node, rows->axis);
    if (count == 0 || (!node.as<op::MatMul>() && std::ranges::none_of(node.inputs, is_narrowed))) continue;
    b.set_origin(node.origin);
    std::vector<Value> operands = node.inputs;
    for (std::size_t i = 0; i < count; ++i) {
      operands[i] = is_narrowed(operands[i]) ? narrowed[operands[i].node->id]
                                             : b.slice(operands[i], rows->axis, rows->start, rows->count);
    }
    narrowed[id] = b.emit(node.op, std::move(operands));
  }
  for (Node* slice : slices) graph.replace(*slice, {narrowed[slice->inputs[0].node->id]});
  graph.tidy();
  return !slices.empty();
}

}  // namespace ingot::opt
