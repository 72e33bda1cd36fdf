// The rewrite driver: greedy peephole rules, CSE and dead-code elimination in one topological sweep. Nodes
// keep no lists of users. A replaced node forwards to its replacement, which each user picks up when the
// sweep reaches it, so a rewrite costs the same however many users it has.
#include "opt/rewrite.h"

#include <fnmatch.h>

#include <algorithm>

#include "base/check.h"

namespace ingot::opt {
namespace {

/// One walk over a graph in dependency order. The nodes that a rule adds are rewritten before the walk goes
/// on, so that each rule sees finished operands.
class Sweep {
 public:
  Sweep(Graph& graph, const Rules& rules, std::span<const std::string> lasting_names,
        const Permission& permits)
      : graph_(graph), builder_(graph), rules_(rules), lasting_names_(lasting_names), permits_(permits) {}

  /// Returns whether anything changed.
  bool run() {
    // A rule's replacement takes a few more rewrites at most; far more means that two rules undo each other.
    constexpr std::size_t most_nodes_per_node = 10'000;
    for (std::size_t i = 0, count = size(); i < count; ++i) {
      const std::size_t limit = size() + most_nodes_per_node + 100 * node_at(i).inputs.size();
      pending_.push_back(&node_at(i));
      while (!pending_.empty()) {
        Node& node = *pending_.back();
        pending_.pop_back();
        visit(node);
        if (size() > limit) fail<InternalError>("a bug in Ingot: rewriting '{}' does not end", *node.origin);
      }
    }
    return changed_;
  }

 private:
  std::size_t size() const { return graph_.nodes().size(); }
  Node& node_at(std::size_t id) const { return *graph_.nodes()[id]; }
  static bool is_pinned(const Node& node) { return node.as<op::Input>() || binds_symbols(node.op); }

  void visit(Node& node) {
    Graph::update_inputs(node);
    if (node.uses == 0 || is_pinned(node)) return;
    const std::size_t first_new = size();
    std::vector<Value> values = replacements_for(node);
    Origin lasting;
    if (!values.empty() && (!permits_ || permits_(node, values[0]))) {
      graph_.replace(node, std::move(values));
      changed_ = true;
      node.uses = 0;
      lasting = release(node);
    }
    for (std::size_t id = size(); id-- > first_new;) {
      Node& added = node_at(id);
      if (lasting) added.origin = lasting;
      if (added.uses == 0) {
        release(added);
      } else {
        pending_.push_back(&added);
      }
    }
  }

  std::vector<Value> replacements_for(Node& node) {
    std::vector<Value> values;
    Node& twin = builder_.share(node);
    for (int i = 0; i < std::ssize(node.types); ++i) {
      const Replacement value = &twin != &node ? twin.result(i) : first_match(node.result(i));
      if (!value) return {};
      values.push_back(*value);
    }
    return values;
  }

  Replacement first_match(Value value) {
    builder_.set_origin(value.node->origin);
    for (const Rule rule : rules_) {
      if (const Replacement found = rule(builder_, value); found && *found != value) return found;
    }
    return std::nullopt;
  }

  /// Empties an unused node, and those that only it used. That keeps `uses` exact and frees folded weights at
  /// once. Returns a lasting name, if one of them had it.
  Origin release(Node& unused) {
    Origin lasting;
    std::vector<Node*> stack = {&unused};
    while (!stack.empty()) {
      Node& node = *stack.back();
      stack.pop_back();
      if (!node.is_constant && !is_view(node.op) && matches_any(lasting_names_, node.origin)) {
        lasting = node.origin;
      }
      Graph::update_inputs(node);
      for (const Value& input : node.inputs) {
        if (--input.node->uses == 0 && !is_pinned(*input.node)) stack.push_back(input.node);
      }
      // No valid node equals this, so the builder never brings it back.
      node.inputs.clear();
      node.op = op::Compact{};
    }
    return lasting;
  }

  Graph& graph_;
  Builder builder_;
  const Rules& rules_;
  std::span<const std::string> lasting_names_;
  const Permission& permits_;
  std::vector<Node*> pending_;
  bool changed_ = false;
};

}  // namespace

bool matches_any(std::span<const std::string> patterns, const Origin& origin) {
  return std::ranges::any_of(patterns, [&](const std::string& pattern) {
    return fnmatch(pattern.c_str(), origin->c_str(), 0) == 0;
  });
}

void rewrite(Graph& graph, const Rules& rules, std::span<const std::string> lasting_names,
             const Permission& permits) {
  // Another sweep finds only what a value's loss of its other users has made possible. The cap keeps the time
  // linear when that happens one link of a chain at a time.
  constexpr int most_sweeps = 8;
  for (int sweep = 0; sweep < most_sweeps; ++sweep) {
    const std::size_t size = graph.nodes().size();
    const bool changed = Sweep(graph, rules, lasting_names, permits).run();
    // A rule that gives up may have added nodes.
    if (changed || graph.nodes().size() != size) graph.tidy();
    if (!changed) break;
  }
}

}  // namespace ingot::opt
