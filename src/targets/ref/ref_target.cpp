#include "targets/ref/ref_target.h"

#include <chrono>

#include "ref/evaluate.h"

namespace ingot {
namespace {

class RefExecutable : public Executable {
 public:
  RefExecutable(std::shared_ptr<const Graph> graph, Counters& counters)
      : graph_(std::move(graph)), counters_(counters) {}

  void run(const Call& call) override {
    const std::vector<Tensor> results =
        ref::evaluate(*graph_, call.inputs, call.bindings, call.run.value_or(runs_++));
    for (std::size_t i = 0; i < results.size(); ++i) copy(results[i], call.outputs[i]);
    counters_.launches += std::ssize(graph_->nodes()) - std::ssize(graph_->inputs());
  }

  std::vector<StepProfile> profile(const Call& call) override {
    std::vector<StepProfile> steps;
    std::vector<std::vector<Tensor>> results;
    for (const auto& node : graph_->nodes()) {
      if (const auto* input = node->as<op::Input>()) {
        results.push_back({call.inputs[input->index]});
        continue;
      }
      std::vector<Tensor> operands;
      for (const Value& operand : node->inputs) operands.push_back(results[operand.node->id][operand.index]);
      const auto start = std::chrono::steady_clock::now();
      results.push_back(ref::evaluate(*node, operands, call.bindings, runs_));
      const std::chrono::duration<double, std::milli> time = std::chrono::steady_clock::now() - start;
      if (node->as<op::Constant>() || is_view(node->op)) continue;
      StepProfile& step = steps.emplace_back(StepProfile{*node->origin, name_of(node->op), time.count()});
      for (const Tensor& tensor : operands) step.bytes += tensor.bytes();
      for (const Tensor& tensor : results.back()) step.bytes += tensor.bytes();
    }
    return steps;
  }

 private:
  std::shared_ptr<const Graph> graph_;
  Counters& counters_;
  std::atomic<std::uint64_t> runs_ = 0;
};

class RefTarget : public Target {
 public:
  explicit RefTarget(Counters& counters) : counters_(counters) {}

  std::string name() const override { return "ref"; }
  std::string description() const override { return "the reference evaluator"; }
  std::optional<OptimizeGoals> goals() const override { return std::nullopt; }

  std::unique_ptr<Executable> compile(std::shared_ptr<const Graph> graph) override {
    return std::make_unique<RefExecutable>(std::move(graph), counters_);
  }

 private:
  Counters& counters_;
};

}  // namespace

std::unique_ptr<Target> make_ref_target(Counters& counters) { return std::make_unique<RefTarget>(counters); }

}  // namespace ingot
