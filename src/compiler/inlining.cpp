// If-conversion. Asking the host which way a branch goes drains the device, so a small branch computes both
// sides and selects. On the side that is not taken, operands that could fault are replaced by harmless ones.

#include "compiler/inlining.h"
#include "ir/matmul.h"

#include <algorithm>

namespace ingot::compiler {
namespace {

// A visit to the host takes as long as a few small kernels, or as moving this much.
constexpr std::size_t most_branch_nodes = 64;
constexpr std::int64_t most_branch_bytes = 32 << 20;

/// The operand that can make the node fault, or raise its alarm.
std::optional<int> risky_operand(const Node& node) {
  if (node.as<op::CheckIndex>() || node.as<op::Watch>()) return 0;
  const auto* elementwise = node.as<op::Elementwise>();
  const bool divides = elementwise != nullptr && (elementwise->fn == Fn::div || elementwise->fn == Fn::rem);
  return divides && is_integer(node.types[0].dtype) ? std::optional(1) : std::nullopt;
}

std::int64_t products_per_result(const Node& node) {
  if (node.as<op::Conv>()) return node.inputs[1].type().elements().sample() / node.inputs[1].dim(0).sample();
  if (node.as<op::Attention>() || node.as<op::PagedAttention>()) return 2 * node.inputs[1].dim(2).sample();
  if (const auto* layer = node.as<op::Recurrent>()) return layer->gates() * node.inputs[1].dim(2).sample();
  const bool sums_along_rows = is_matmul(node.op) || node.as<op::Cholesky>() ||
                               node.as<op::CholeskyInverse>() || node.as<op::TriangularSolve>();
  return sums_along_rows ? node.inputs[0].dim(-1).sample() : 0;
}

bool is_small(const op::Branch& branch) {
  const Graph& one = *branch.if_true;
  const Graph& other = *branch.if_false;
  return is_plain(one) && is_plain(other) && one.nodes().size() + other.nodes().size() <= most_branch_nodes &&
         estimated_bytes(one) + estimated_bytes(other) <= most_branch_bytes;
}

std::vector<Value> both_sides(Builder& b, const Node& node) {
  const Value condition = node.inputs[0];
  const auto side = [&](const Graph& graph, Value is_taken) {
    return InlinedGraph(b, graph, {node.inputs.begin() + 1, node.inputs.end()}, is_taken)
        .copies_of(graph.outputs());
  };
  b.set_origin(node.origin);
  const Value opposite = b.equal(condition, 0.0);
  std::vector<Value> results = side(*node.as<op::Branch>()->if_true, condition);
  const std::vector<Value> others = side(*node.as<op::Branch>()->if_false, opposite);
  b.set_origin(node.origin);
  for (std::size_t i = 0; i < results.size(); ++i) results[i] = b.select(condition, results[i], others[i]);
  return results;
}

}  // namespace

InlinedGraph::InlinedGraph(Builder& b, const Graph& graph, const std::vector<Value>& arguments,
                           Value is_wanted) {
  for (const auto& node : graph.nodes()) {
    if (const auto* input = node->as<op::Input>()) {
      results_.push_back({arguments[input->index]});
      continue;
    }
    b.set_origin(node->origin);
    std::vector<Value> operands = copies_of(node->inputs);
    if (const std::optional<int> risky = risky_operand(*node); risky && is_wanted) {
      const double harmless = node->as<op::CheckIndex>() ? 0 : 1;
      Value& operand = operands[*risky];
      operand = b.select(is_wanted, operand, b.scalar(operand.dtype(), harmless));
    }
    results_.push_back(b.emit_all(node->op, std::move(operands)));
  }
}

std::vector<Value> InlinedGraph::copies_of(std::vector<Value> originals) const {
  for (Value& value : originals) value = copy_of(value);
  return originals;
}

bool is_plain(const Graph& graph) {
  return std::ranges::none_of(graph.nodes(), [](const std::unique_ptr<Node>& node) {
    // Random numbers change with each run of a stage, and so would repeat within one. An empty axis has no
    // harmless index, and a bag has no one operand that makes it harmless.
    const auto* check = node->as<op::CheckIndex>();
    return !subgraphs(node->op).empty() || binds_symbols(node->op) || node->as<op::Random>() ||
           node->as<op::EmbeddingBag>() || (check != nullptr && check->limit.sample() == 0);
  });
}

bool may_fault(const Graph& graph) {
  return std::ranges::any_of(graph.nodes(),
                             [](const auto& node) { return risky_operand(*node).has_value(); });
}

std::int64_t estimated_bytes(const Graph& graph) {
  constexpr std::int64_t products_per_byte = 8;
  std::int64_t bytes = 1;
  for (const auto& node : graph.nodes()) {
    if (is_view(node->op)) continue;
    const TensorType& type = node->types[0];
    bytes += type.elements().sample() * static_cast<std::int64_t>(size_of(type.dtype));
    bytes += type.elements().sample() * products_per_result(*node) / products_per_byte;
  }
  return bytes;
}

void merge_small_branches(Graph& graph) {
  std::vector<Node*> branches;
  for (const auto& node : graph.nodes()) {
    for (Graph* subgraph : subgraphs(node->op)) merge_small_branches(*subgraph);
    if (node->as<op::Branch>() && is_small(*node->as<op::Branch>())) branches.push_back(node.get());
  }
  if (branches.empty()) return;
  Builder b(graph);
  for (Node* branch : branches) {
    Graph::update_inputs(*branch);
    graph.replace(*branch, both_sides(b, *branch));
  }
  graph.tidy();
}

}  // namespace ingot::compiler
