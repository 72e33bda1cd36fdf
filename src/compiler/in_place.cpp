// Makes a KV cache cost only its new rows. It follows each tied output back through Scatters, reshapes and
// transposes to its input. Exporters transpose a cache so as to index its leading axis, and transpose it back
// afterwards; the row numbers are then translated to the cache's own order, and nothing is moved.
#include "compiler/in_place.h"

#include <algorithm>
#include <unordered_set>

#include "lower/idioms.h"

namespace ingot::compiler {
namespace {

using namespace lowering;

/// How a value's elements stand to the input's: those of `base`, transposed. Empty for the same order.
struct Order {
  Shape base;
  std::vector<int> permutation;

  Shape shape() const {
    Shape permuted;
    for (const int axis : permutation) permuted.push_back(base[axis]);
    return permuted;
  }
};

struct Write {
  Node* scatter = nullptr;
  /// The input, or the Scatter before.
  const Node* source = nullptr;
  Order order;
  /// The axes of the transposed shape that the Scatter's rows number.
  int indexed_axes = 0;
};

/// Nothing if a reshape has merged axes that an earlier transpose moved.
std::optional<Order> after_transpose(const Order& order, Value transposed) {
  Order next = {transposed.input(0).shape(), transposed.as<op::Transpose>()->permutation};
  if (!order.permutation.empty()) {
    if (order.shape() != next.base) return std::nullopt;
    next.base = order.base;
    for (int& axis : next.permutation) axis = order.permutation[axis];
  }
  return std::ranges::is_sorted(next.permutation) ? Order() : next;
}

std::optional<int> axes_before_width(const Shape& shape, const Dim& width) {
  for (int axis = 0; axis <= std::ssize(shape); ++axis) {
    if (product(std::span(shape).subspan(axis)) == width) return axis;
  }
  return std::nullopt;
}

/// In order. None unless they are all that lies between the two values.
std::vector<Write> writes_between(Value input, Value output) {
  std::vector<Value> path;
  for (Value value = output; value != input; value = value.input(0)) {
    const auto* scatter = value.as<op::Scatter>();
    if (!value.as<op::Reshape>() && !value.as<op::Transpose>() && (!scatter || scatter->combine)) return {};
    path.insert(path.begin(), value);
  }
  std::vector<Write> writes;
  std::optional<Order> order = Order();
  for (const Value& value : path) {
    if (value.as<op::Transpose>()) order = after_transpose(*order, value);
    if (!order) return {};
    if (!value.as<op::Scatter>()) continue;
    const std::optional<int> axes =
        order->permutation.empty() ? 0 : axes_before_width(order->shape(), value.dim(1));
    if (!axes) return {};
    writes.push_back({value.node, writes.empty() ? input.node : writes.back().scatter, *order, *axes});
  }
  return order->permutation.empty() && output.type() == input.type() ? writes : std::vector<Write>();
}

class Readers {
 public:
  explicit Readers(const Graph& graph) : readers_(graph.nodes().size()), is_end_(graph.nodes().size()) {
    for (const auto& node : graph.nodes()) {
      for (const Value& input : node->inputs) readers_[input.node->id].push_back(node.get());
      is_end_[node->id] = binds_symbols(node->op) || !subgraphs(node->op).empty();
    }
    for (const Value& output : graph.outputs()) is_end_[output.node->id] = true;
  }

  /// Whether all that reads the old rows leads only to the write, and so has finished before it.
  bool end_at(const Write& write) const {
    std::unordered_set<const Node*> seen = {write.scatter};
    for (std::vector open = {write.source}; !open.empty();) {
      const Node* node = open.back();
      open.pop_back();
      if (!seen.insert(node).second) continue;
      if (is_end_[node->id]) return false;
      open.insert(open.end(), readers_[node->id].begin(), readers_[node->id].end());
    }
    return true;
  }

 private:
  std::vector<std::vector<const Node*>> readers_;
  std::vector<bool> is_end_;
};

/// The write's row numbers and updates in the input's own order. A row there is as much as stays in one
/// piece.
std::pair<Value, Value> in_own_order(Builder& b, const Write& write) {
  const Value rows = write.scatter->inputs[1];
  const Value updates = write.scatter->inputs[2];
  const std::vector<int>& permutation = write.order.permutation;
  if (permutation.empty()) return {rows, updates};
  const Shape shape = write.order.shape();
  int end = static_cast<int>(shape.size());
  while (end > write.indexed_axes && permutation[end - 1] == end - 1) --end;
  const Dim pieces = product(subshape(shape, write.indexed_axes, end));
  Value rest = b.add(b.mul(insert_axis(b, rows, 1), b.size(pieces)), positions(b, pieces, 1, 2));
  std::vector<Value> coordinates(end);
  for (int axis = end - 1; axis >= 0; --axis) {
    coordinates[permutation[axis]] = b.map(Fn::rem, rest, b.size(shape[axis]));
    rest = b.div(rest, b.size(shape[axis]));
  }
  const Value numbers =
      flattened(b, masked(b, b.less_equal(0, insert_axis(b, rows, 1)),
                          linear_index(b, coordinates, subshape(write.order.base, 0, end)), -1));
  return {numbers, b.reshape(updates, {numbers.dim(0), product(std::span(shape).subspan(end))})};
}

std::size_t first_tensor_of(std::span<const Port> ports, int number) {
  std::size_t first = 0;
  for (const Port& port : ports.first(number)) first += port.count;
  return first;
}

bool is_tensor(std::span<const Port> ports, int number) {
  return number >= 0 && number < std::ssize(ports) && ports[number].kind == Port::Kind::tensor;
}

}  // namespace

void update_in_place(Lowered& lowered, const LoweringRequest& request) {
  if (request.ties.empty() || !lowered.is_complete) return;
  Graph& graph = *lowered.graph;
  const Readers readers(graph);
  struct Chain {
    Value input;
    std::size_t output = 0;
    std::vector<Write> writes;
  };
  std::vector<Chain> chains;
  for (const Tie& tie : request.ties) {
    if (!is_tensor(request.ports, tie.input) || !is_tensor(lowered.ports, tie.output)) continue;
    const Value input = graph.inputs()[first_tensor_of(request.ports, tie.input)];
    const std::size_t output = first_tensor_of(lowered.ports, tie.output);
    std::vector<Write> writes = writes_between(input, graph.outputs()[output]);
    if (!writes.empty() && std::ranges::count(chains, input, &Chain::input) == 0 &&
        std::ranges::all_of(writes, [&](const Write& write) { return readers.end_at(write); }))
      chains.push_back({input, output, std::move(writes)});
  }

  std::vector<Value> outputs = graph.outputs();
  Builder b(graph);
  for (const Chain& chain : chains) {
    Value current = chain.input;
    for (const Write& write : chain.writes) {
      b.set_origin(write.scatter->origin);
      const auto [rows, updates] = in_own_order(b, write);
      const std::vector<Value> results =
          b.emit_all(op::Update{write.scatter->as<op::Scatter>()->distinct}, {current, rows, updates});
      current = results[0];
      outputs.insert(outputs.end(), results.begin() + 1, results.end());
      const Order& order = write.order;
      const Value seen = order.permutation.empty()
                             ? current
                             : b.transpose(b.reshape(current, order.base), order.permutation);
      graph.replace(*write.scatter, {b.reshape(seen, write.scatter->types[0].shape)});
    }
    outputs[chain.output] = current;
  }
  graph.set_outputs(std::move(outputs));
  graph.tidy();
}

}  // namespace ingot::compiler
