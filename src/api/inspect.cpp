#include "ingot/inspect.h"

#include <algorithm>

#include "base/check.h"
#include "ingot/model_node.h"
#include "lower/operators.h"
#include "runtime/interface.h"
#include "runtime/program_impl.h"
#include "runtime/state.h"

namespace ingot {
namespace {

bool is_assignment(const ModelNode& node) { return node.domain == "ingot" && node.op_type == "Assign"; }

void refuse_nested_assignments(const ModelNode& outer) {
  for (const ModelGraph* graph : nested_graphs(outer)) {
    for (const ModelNode& node : graph->nodes) {
      if (is_assignment(node))
        fail<ModelError>("the Assign '{}' is inside '{}', but must be in the main graph", label_of(node),
                         label_of(outer));
      refuse_nested_assignments(node);
    }
  }
}

/// A plan's inputs and outputs, which both end with the state's.
struct Interface {
  Interface(const Model& source, Options options) {
    options.state = state_of(source, options);
    const Model model = runtime::with_state_inputs_last(source, options);
    inputs = runtime::declared_inputs(model, options);
    outputs = runtime::declared_outputs(model, runtime::with_state_outputs_last(options, model));
    state_size = std::ssize(options.state);
  }

  std::vector<ValueInfo> inputs;
  std::vector<ValueInfo> outputs;
  std::ptrdiff_t state_size = 0;
};

}  // namespace

std::string operator_name(const ModelNode& node) { return lowering::qualified_name(node); }

std::vector<ValueInfo> inputs_of(const Model& model, const Options& options) {
  const Interface all(model, options);
  return {all.inputs.begin(), all.inputs.end() - all.state_size};
}

std::vector<ValueInfo> outputs_of(const Model& model, const Options& options) {
  const Interface all(model, options);
  return {all.outputs.begin(), all.outputs.end() - all.state_size};
}

std::map<std::string, std::string> state_of(const Model& model, const Options& options) {
  std::map<std::string, std::string> state = options.state;
  for (const ModelNode& node : model.graph.nodes) {
    refuse_nested_assignments(node);
    if (!is_assignment(node)) continue;
    if (node.inputs.size() != 2 || node.outputs.size() != 1)
      fail<ModelError>("the Assign '{}' must have two inputs and one output", label_of(node));
    const std::string& name = node.inputs[0];
    if (!model.graph.initializers.contains(name) &&
        std::ranges::count(model.graph.inputs, name, &ValueInfo::name) == 0)
      fail<ModelError>("the Assign '{}' is to '{}', which is neither an input nor an initializer",
                       label_of(node), name);
    const std::string& replacing = state.try_emplace(name, node.outputs[0]).first->second;
    if (replacing == node.outputs[0]) continue;
    if (options.state.contains(name))
      fail<OptionError>("state replaces '{}' with '{}', but the model assigns it '{}'", name, replacing,
                        node.outputs[0]);
    fail<ModelError>("the model assigns '{}' both '{}' and '{}'", name, replacing, node.outputs[0]);
  }
  return state;
}

std::vector<ValueInfo> state_inputs_of(const Model& model, const Options& options) {
  const Interface all(model, options);
  return {all.inputs.end() - all.state_size, all.inputs.end()};
}

std::vector<ValueInfo> state_inputs_of(const Program& program) {
  const Program::Impl& impl = Program::Impl::of(program);
  return {impl.plan_inputs.begin() + std::ssize(impl.inputs), impl.plan_inputs.end()};
}

std::string type_text(const ValueInfo& value) { return runtime::describe_type(value); }

}  // namespace ingot
