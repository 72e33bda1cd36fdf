// Splits a graph where the host has to look at data: at sizes that are read, loops and branches. What lies
// between becomes stages, which a target compiles and can replay as a whole.

#include "compiler/stages.h"

#include <algorithm>
#include <limits>
#include <unordered_map>
#include <unordered_set>

#include "base/check.h"
#include "compiler/guarded_iterations.h"

namespace ingot::compiler {
namespace {

/// Whether the runtime, and not the target, carries the node out.
bool ends_stage(const Node& node) { return binds_symbols(node.op) || !subgraphs(node.op).empty(); }

/// Whether each stage that reads the node does better to have its own copy than to be handed the result.
bool is_copied(const Node& node) {
  return node.is_constant || is_view(node.op) || node.as<op::Sizes>() || node.as<op::Iota>();
}

/// How many of the node's leading operands the host reads.
std::size_t control_operands(const Node& node) {
  return node.as<op::Loop>() || node.as<op::HostCall>() ? 2 : 1;
}

/// Whether the node is small, and gives the same bits on the host as on any target.
bool suits_host(const Node& node) {
  const auto is_small = [](const TensorType& type) {
    return is_static(type.shape) && type.elements().sample() <= most_control_elements;
  };
  if (!std::ranges::all_of(node.types, is_small) || node.as<op::Random>() || node.as<op::Update>())
    return false;
  return is_view(node.op) || node.as<op::Cast>() || node.as<op::Bitcast>() || ends_stage(node) ||
         std::ranges::none_of(node.inputs, [](Value input) { return is_float(input.dtype()); });
}

using Graphs = std::vector<std::shared_ptr<const Graph>>;

/// A part of a graph as a graph of its own, and the values that its inputs stand for.
struct Part {
  std::shared_ptr<const Graph> graph;
  std::vector<Value> inputs;
};

/// Copies the nodes behind `outputs`, as far back as `belongs` holds.
Part extract(const Graph& whole, const std::vector<Value>& outputs,
             const std::function<bool(const Node&)>& belongs) {
  const auto graph = std::make_shared<Graph>(whole.symbols());
  Part part{graph, {}};
  std::unordered_map<Value, Value> copies;
  std::unordered_set<const Node*> seen;
  std::vector<Node*> nodes;
  for (std::vector<Value> open = outputs; !open.empty();) {
    const Value value = open.back();
    open.pop_back();
    if (!belongs(*value.node)) {
      if (copies.emplace(value, Value()).second) part.inputs.push_back(value);
    } else if (seen.insert(value.node).second) {
      nodes.push_back(value.node);
      open.insert(open.end(), value.node->inputs.begin(), value.node->inputs.end());
    }
  }
  std::ranges::sort(part.inputs, {}, [](Value value) { return std::pair(value.node->id, value.index); });
  std::ranges::sort(nodes, {}, &Node::id);

  const auto copies_of = [&](std::vector<Value> values) {
    for (Value& value : values) value = copies.at(value);
    return values;
  };
  for (const Value& input : part.inputs) copies[input] = graph->add_input(input.type(), *input.node->origin);
  for (Node* node : nodes) {
    Node& copy = graph->add(node->op, copies_of(node->inputs), node->origin);
    for (int i = 0; i < std::ssize(node->types); ++i) copies[node->result(i)] = copy.result(i);
  }
  graph->set_outputs(copies_of(outputs));
  graph->tidy();
  return part;
}

std::vector<InPlace> updates_of(const Graph& stage) {
  std::unordered_map<Value, int> numbers;
  for (int i = 0; i < std::ssize(stage.outputs()); ++i) numbers.emplace(stage.outputs()[i], i);
  std::vector<InPlace> updates;
  for (const auto& node : stage.nodes()) {
    if (!node->as<op::Update>()) continue;
    const auto output = numbers.find(node->result());
    updates.push_back({updated_input(node->result()).as<op::Input>()->index,
                       output != numbers.end() ? output->second : -1, numbers.at(node->result(1)),
                       numbers.at(node->result(2))});
  }
  return updates;
}

/// Stage k runs just before the k-th node that ends a stage, and one more runs last. Each node goes into the
/// latest stage that it can, so that little is computed before a read has passed its guards.
class Splitter {
 public:
  /// The host reads the first `control_outputs` outputs.
  Splitter(std::shared_ptr<const Graph> graph, std::size_t control_outputs, const Target& target, Plan& plan,
           Graphs& stage_graphs)
      : graph_(std::move(graph)),
        control_outputs_(control_outputs),
        target_(target),
        plan_(plan),
        stage_graphs_(stage_graphs) {}

  Routine build() {
    for (const Value& input : graph_->inputs()) slot_of(input);
    for (const auto& node : graph_->nodes()) {
      if (ends_stage(*node)) ends_.push_back(node.get());
    }
    if (is_plain()) {
      add_stage({graph_, graph_->inputs()}, graph_->outputs(), /*is_last=*/true);
      routine_.outputs = routine_.steps[0].outputs;
      routine_.is_one_stage = true;
    } else {
      read_.insert(graph_->outputs().begin(), graph_->outputs().end());
      for (const auto& node : graph_->nodes()) read_.insert(node->inputs.begin(), node->inputs.end());
      assign_stages();
      for (int stage = 0; stage < std::ssize(ends_); ++stage) {
        Node& end = *ends_[stage];
        add_end(end, provide(stage, end.inputs, control_operands(end)));
      }
      routine_.outputs = provide(static_cast<int>(ends_.size()), graph_->outputs(), control_outputs_);
    }
    note_last_reads();
    return std::move(routine_);
  }

 private:
  /// Whether the target can take the graph as it is.
  bool is_plain() const {
    const std::vector<Value>& outputs = graph_->outputs();
    return ends_.empty() && control_outputs_ == 0 && !outputs.empty() &&
           std::unordered_set(outputs.begin(), outputs.end()).size() == outputs.size() &&
           std::ranges::none_of(outputs, [](Value x) { return x.as<op::Input>() || x.as<op::Constant>(); }) &&
           std::ranges::all_of(graph_->inputs(), [](Value input) { return input.node->uses > 0; });
  }

  static bool is_given(const Node& node) { return node.as<op::Input>() || ends_stage(node); }

  void assign_stages() {
    const auto& nodes = graph_->nodes();
    on_host_.resize(nodes.size());
    for (const auto& node : nodes) {
      on_host_[node->id] = suits_host(*node) &&
                           (is_given(*node) ||
                            std::ranges::all_of(node->inputs, [&](Value x) { return on_host_[x.node->id]; }));
    }
    stage_of_.assign(nodes.size(), no_stage);
    const auto want = [&](const std::vector<Value>& values, std::size_t controls, int stage) {
      for (std::size_t i = 0; i < values.size(); ++i) {
        int& latest = stage_of_[values[i].node->id];
        if (i >= controls || !on_host_[values[i].node->id]) latest = std::min(latest, stage);
      }
    };
    int stage = static_cast<int>(ends_.size());
    want(graph_->outputs(), control_outputs_, stage);
    for (auto node = nodes.rbegin(); node != nodes.rend(); ++node) {
      if (ends_stage(**node)) {
        want((*node)->inputs, control_operands(**node), --stage);
      } else {
        want((*node)->inputs, 0, stage_of_[(*node)->id]);
      }
    }
    find_stage_outputs();
  }

  /// Lists, for each stage, the values that it computes for later steps.
  void find_stage_outputs() {
    const auto& nodes = graph_->nodes();
    stage_outputs_.resize(ends_.size() + 1);
    std::unordered_set<Value> listed;
    const auto hand_over = [&](Value value, int stage) {
      if (listed.insert(value).second) stage_outputs_[stage].push_back(value);
    };
    // The last stage that holds each node or a copy of it.
    std::vector<int> last_stage(nodes.size(), -1);
    const auto read_outside = [&](const std::vector<Value>& values, std::size_t controls, int stage) {
      for (std::size_t i = 0; i < values.size(); ++i) {
        const Node& node = *values[i].node;
        if (is_given(node) || node.as<op::Constant>() || (i < controls && on_host_[node.id])) continue;
        hand_over(values[i], is_copied(node) ? stage : stage_of_[node.id]);
        last_stage[node.id] = std::max(last_stage[node.id], stage);
      }
    };
    for (int stage = 0; stage < std::ssize(ends_); ++stage) {
      read_outside(ends_[stage]->inputs, control_operands(*ends_[stage]), stage);
    }
    read_outside(graph_->outputs(), control_outputs_, static_cast<int>(ends_.size()));
    for (auto entry = nodes.rbegin(); entry != nodes.rend(); ++entry) {
      const Node& node = **entry;
      if (is_given(node) || stage_of_[node.id] == no_stage) continue;
      const int stage = is_copied(node) ? last_stage[node.id] : stage_of_[node.id];
      for (const Value& input : node.inputs) {
        const Node& source = *input.node;
        last_stage[source.id] = std::max(last_stage[source.id], stage);
        if (!is_given(source) && !is_copied(source) && stage_of_[source.id] < stage) {
          hand_over(input, stage_of_[source.id]);
        }
      }
    }
  }

  /// Adds the steps of `stage`, and returns the slots that then hold `values`.
  std::vector<int> provide(int stage, const std::vector<Value>& values, std::size_t controls) {
    std::vector<int> slots;
    for (std::size_t i = 0; i < values.size(); ++i) {
      const Node& node = *values[i].node;
      const bool is_host_math =
          i < controls && on_host_[node.id] && !is_given(node) && !node.as<op::Constant>();
      slots.push_back(is_host_math ? add_host_math(values[i]) : slot_of(values[i]));
    }
    if (const std::vector<Value>& outputs = stage_outputs_[stage]; !outputs.empty()) {
      const auto belongs = [&](const Node& node) {
        return !is_given(node) && (is_copied(node) || stage_of_[node.id] == stage);
      };
      add_stage(extract(*graph_, outputs, belongs), outputs, /*is_last=*/stage == std::ssize(ends_));
    }
    return slots;
  }

  int add_host_math(Value value) {
    const Part part = extract(*graph_, {value}, [](const Node& node) { return !is_given(node); });
    routine_.steps.push_back({step::HostMath{part.graph}, slots_of(part.inputs), {routine_.slot_count}});
    return routine_.slot_count++;
  }

  void add_stage(const Part& part, const std::vector<Value>& outputs, bool is_last) {
    const step::Stage step = {static_cast<int>(plan_.stages.size())};
    Stage& stage = plan_.stages.emplace_back();
    for (const Value& output : outputs) stage.types.push_back(output.type());
    stage.updates = updates_of(*part.graph);
    if (is_last) {
      std::unordered_map<Value, int> numbers;
      for (int i = 0; i < std::ssize(graph_->outputs()); ++i) numbers.emplace(graph_->outputs()[i], i);
      for (const Value& output : outputs) stage.output_numbers.push_back(numbers.at(output));
    }
    stage_graphs_.push_back(part.graph);
    routine_.steps.push_back({step, slots_of(part.inputs), slots_of(outputs)});
  }

  std::shared_ptr<const Routine> nested(const std::shared_ptr<Graph>& graph,
                                        std::size_t control_outputs) const {
    return std::make_shared<Routine>(Splitter(graph, control_outputs, target_, plan_, stage_graphs_).build());
  }

  step::Loop loop_step(Node& node) const {
    const op::Loop& loop = *node.as<op::Loop>();
    step::Loop step = {nested(loop.body, 1),
                       loop.state_count,
                       {node.types.begin() + loop.state_count, node.types.end() - 1}};
    if (!target_.features().is_remote) return step;
    if (const auto block =
            guarded_iterations(node, read_.contains(node.result(static_cast<int>(node.types.size()) - 1)))) {
      step.block = nested(block->graph, 0);
      step.block_iterations = block->iterations;
      step.block_counts_iterations = block->counts_iterations;
    }
    return step;
  }

  void add_end(Node& node, std::vector<int> operands) {
    Step added = {{}, std::move(operands)};
    for (int i = 0; i < std::ssize(node.types); ++i) added.outputs.push_back(slot_of(node.result(i)));
    if (const auto* read = node.as<op::ReadSizes>()) {
      added.action = step::Read{read->first_symbol};
    } else if (node.as<op::Loop>()) {
      added.action = loop_step(node);
    } else if (const auto* branch = node.as<op::Branch>()) {
      added.action = step::Branch{nested(branch->if_true, 0), nested(branch->if_false, 0)};
    } else {
      const op::HostCall& call = *node.as<op::HostCall>();
      added.action =
          step::HostLoop{static_cast<int>(plan_.host_tasks.size()), call.first_symbol, call.symbol_count};
      plan_.host_tasks.push_back(call.task);
    }
    routine_.steps.push_back(std::move(added));
  }

  int slot_of(Value value) {
    const auto [entry, is_new] = slots_.emplace(value, routine_.slot_count);
    if (!is_new) return entry->second;
    if (const auto* constant = value.as<op::Constant>()) {
      Tensor tensor = constant->value.read();
      if (tensor.elements() > most_control_elements && target_.device()) {
        tensor = target_.device()->allocate(tensor.dtype(), tensor.shape(), Memory::device, 0);
        copy(constant->value.read(), tensor);
      }
      routine_.constants.emplace_back(entry->second, tensor.dense());
    }
    if (value.as<op::Input>()) routine_.target_reads.push_back(false);
    return routine_.slot_count++;
  }

  std::vector<int> slots_of(const std::vector<Value>& values) {
    std::vector<int> slots;
    for (const Value& value : values) slots.push_back(slot_of(value));
    return slots;
  }

  void note_last_reads() {
    std::vector<bool> is_read_later(routine_.slot_count);
    for (const int slot : routine_.outputs) is_read_later[slot] = true;
    for (auto step = routine_.steps.rbegin(); step != routine_.steps.rend(); ++step) {
      for (const std::vector<int>* slots : {&step->outputs, &step->inputs}) {
        for (const int slot : *slots) {
          if (!is_read_later[slot]) step->released.push_back(slot);
          is_read_later[slot] = true;
        }
      }
      for (const int slot : step->inputs) {
        if (slot < std::ssize(routine_.target_reads) &&
            !std::holds_alternative<step::HostMath>(step->action)) {
          routine_.target_reads[slot] = true;
        }
      }
    }
  }

  static constexpr int no_stage = std::numeric_limits<int>::max();

  std::shared_ptr<const Graph> graph_;
  const std::size_t control_outputs_;
  const Target& target_;
  Plan& plan_;
  Graphs& stage_graphs_;
  Routine routine_;
  std::vector<Node*> ends_;
  std::unordered_set<Value> read_;
  /// By node: whether the host can compute it from given values alone, and the first stage that needs it.
  std::vector<bool> on_host_;
  std::vector<int> stage_of_;
  std::vector<std::vector<Value>> stage_outputs_;
  std::unordered_map<Value, int> slots_;
};

}  // namespace

Graphs split_into_stages(std::shared_ptr<const Graph> graph, const Target& target, Plan& plan) {
  Graphs stage_graphs;
  plan.routine = Splitter(std::move(graph), 0, target, plan, stage_graphs).build();
  return stage_graphs;
}

}  // namespace ingot::compiler
