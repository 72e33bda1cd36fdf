#include "bisect.h"

#include <fmt/core.h>

#include <algorithm>
#include <set>
#include <unordered_map>

#include "ingot/model_node.h"
#include "output.h"
#include "session.h"

namespace ingot::cli {
namespace {

using Names = std::vector<std::string>;
using NodeSet = std::set<int>;

class Bisection {
 public:
  Bisection(const Model& model, const Options& options, const Inputs& request, const Tolerance& tolerance)
      : model_(model), options_(options), request_(request), tolerance_(tolerance) {
    options_.dump.clear();
    for (int i = 0; i < std::ssize(model.graph.nodes); ++i) {
      for (const std::string& name : model.graph.nodes[i].outputs) producers_[name] = i;
    }
    producers_.erase("");
  }

  /// Each trial asks for one node's values. A wrong one leaves its ancestors under suspicion, and a right one
  /// clears them.
  std::optional<int> find_node(const std::string& output, Names& wrong_values) {
    if (!producers_.contains(output) || !is_wrong({output})) return std::nullopt;
    int culprit = producers_.at(output);
    wrong_values = {output};
    for (NodeSet suspects = ancestors(culprit, nullptr); suspects.size() > 1;) {
      progress_.set(fmt::format("bisecting {} nodes", suspects.size()));
      const int middle = middle_of(suspects);
      const NodeSet upstream = ancestors(middle, &suspects);
      if (const Names values = values_read(middle, suspects); is_wrong(values)) {
        culprit = middle;
        wrong_values = values;
        suspects = upstream;
      } else {
        std::erase_if(suspects, [&](int node) { return upstream.contains(node); });
      }
    }
    return culprit;
  }

  std::string find_rewrite(const Names& values) {
    const Outputs expected = run(values, reference_options(options_));
    Names offered;
    const auto is_wrong_after = [&](std::size_t allowed) {
      offered.clear();
      Options options = options_;
      options.allow_rewrite = [&](const std::string& rewrite) {
        offered.push_back(rewrite);
        return offered.size() <= allowed;
      };
      return !agree(run(values, options), expected, tolerance_);
    };
    progress_.set("bisecting rewrites");
    if (is_wrong_after(0) || !is_wrong_after(SIZE_MAX)) return "";
    const Names rewrites = offered;
    std::size_t right = 0;
    std::size_t wrong = rewrites.size();
    while (wrong - right > 1) {
      progress_.set(fmt::format("bisecting {} rewrites", wrong - right));
      const std::size_t middle = (right + wrong) / 2;
      (is_wrong_after(middle) ? wrong : right) = middle;
    }
    return rewrites.at(right);
  }

 private:
  Outputs run(const Names& values, Options options) const {
    options.outputs = values;
    std::erase_if(options.io_types, [&](const auto& entry) {
      const auto is_named = [&](const auto& pair) {
        return pair.first == entry.first || pair.second == entry.first;
      };
      return !request_.contains(entry.first) && std::ranges::count(values, entry.first) == 0 &&
             std::ranges::none_of(options.state, is_named);
    });
    Outputs results = results_of(compile(model_, options), options, request_);
    results.resize(values.size());
    return results;
  }

  bool is_wrong(const Names& values) const {
    return !agree(run(values, options_), run(values, reference_options(options_)), tolerance_);
  }

  /// The node and those that it depends on, by way of `among` alone if that is given.
  NodeSet ancestors(int node, const NodeSet* among) const {
    NodeSet found = {node};
    for (std::vector<int> pending = {node}; !pending.empty();) {
      const Names read = names_read(model_.graph.nodes[pending.back()]);
      pending.pop_back();
      for (const std::string& name : read) {
        const auto producer = producers_.find(name);
        if (producer == producers_.end() || (among != nullptr && !among->contains(producer->second)))
          continue;
        if (found.insert(producer->second).second) pending.push_back(producer->second);
      }
    }
    return found;
  }

  /// Of a few evenly spaced suspects short of the last, the one with nearest to half of them upstream.
  int middle_of(const NodeSet& suspects) const {
    constexpr std::size_t most_tried = 32;
    const std::vector<int> nodes(suspects.begin(), std::prev(suspects.end()));
    std::pair<std::int64_t, int> best = {INT64_MAX, 0};
    for (std::size_t i = 0; i < nodes.size(); i += nodes.size() / most_tried + 1) {
      const std::int64_t upstream = std::ssize(ancestors(nodes[i], &suspects));
      best = std::min(best, {std::abs(2 * upstream - std::ssize(suspects)), nodes[i]});
    }
    return best.second;
  }

  Names values_read(int node, const NodeSet& readers) const {
    std::set<std::string> values;
    for (const int reader : readers) {
      for (const std::string& name : names_read(model_.graph.nodes[reader])) {
        if (producers_.contains(name) && producers_.at(name) == node) values.insert(name);
      }
    }
    return {values.begin(), values.end()};
  }

  const Model& model_;
  Options options_;
  const Inputs& request_;
  const Tolerance& tolerance_;
  std::unordered_map<std::string, int> producers_;
  Progress progress_{"bisecting"};
};

}  // namespace

Options reference_options(const Options& options) {
  return {.target = "ref",
          .threads = options.threads,
          .io_types = options.io_types,
          .outputs = options.outputs,
          .state = options.state,
          .seed = options.seed};
}

Outputs results_of(const Program& program, const Options& options, Inputs request) {
  const State state = take_state(program, options, request);
  Outputs results = program.run(request, {.state = state});
  for (const auto& [name, value] : state.values()) results.emplace_back(options.state.at(name), value);
  return results;
}

Culprit bisect(const Model& model, const Options& options, const Inputs& request, const Tolerance& tolerance,
               const Names& wrong_outputs) {
  Bisection bisection(model, options, request, tolerance);
  Names values = options.outputs;
  if (values.empty()) {
    for (const ValueInfo& output : model.graph.outputs) values.push_back(output.name);
  }
  Culprit culprit;
  for (const std::string& output : wrong_outputs) {
    if (const std::optional<int> node = bisection.find_node(output, values)) {
      culprit = {label_of(model.graph.nodes[*node]), model.graph.nodes[*node].op_type};
      break;
    }
  }
  culprit.rewrite = bisection.find_rewrite(values);
  return culprit;
}

}  // namespace ingot::cli
