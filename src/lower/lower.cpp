// Lowers a model node by node for sample sizes, folding shape arithmetic into symbolic Dims as it goes. Where
// a size comes from data and has no sample, it returns the graph so far, for the caller to run before
// lowering again.
#include "lower/lower.h"

#include <algorithm>
#include <set>

#include "ingot/inspect.h"
#include "lower/operators.h"
#include "model/graph_order.h"
#include "ref/fold.h"

namespace ingot {
namespace {

using namespace lowering;

/// The newest version of the default domain whose operators are known.
constexpr int newest_opset = 29;

std::string subject_of(const Model& model) {
  return model.source.empty() ? "the model" : text("'{}'", model.source);
}

std::vector<std::string> wanted_outputs(const Model& model, const Options& options) {
  if (options.outputs.empty()) return output_names(model.graph);
  std::set<std::string> unknown(options.outputs.begin(), options.outputs.end());
  for (const ValueInfo& input : model.graph.inputs) unknown.erase(input.name);
  for (const auto& initializer : model.graph.initializers) unknown.erase(initializer.first);
  for (const ModelNode& node : model.graph.nodes) {
    for (const std::string& name : node.outputs) {
      if (!name.empty()) unknown.erase(name);
    }
  }
  if (!unknown.empty()) {
    fail<OptionError>("the option 'outputs' names '{}', but {} has no such value", join(unknown, "', '"),
                      subject_of(model));
  }
  return options.outputs;
}

/// Gathers what a model needs and Ingot lacks.
class Shortfalls {
 public:
  void check_graph(const ModelGraph& graph, const std::vector<std::string>& wanted) {
    for (const ValueInfo& input : graph.inputs) {
      if (!input.unsupported_type.empty())
        note(text("the type {}", input.unsupported_type), "input", input.name);
    }
    for (const NeededNode& needed : needed_nodes(graph, wanted)) check_node(graph, *needed.node);
  }

  void note(const std::string& what, const char* kind, const std::string& name) {
    Uses& uses = uses_[what];
    if (uses.count++ == 0) uses.first = text("{} '{}'", kind, name);
  }

  std::string report() const {
    std::string lines;
    for (const auto& [what, uses] : uses_) {
      lines += text("\n  {}, in {}{}", what, uses.first,
                    uses.count > 1 ? text(" and {} more", uses.count - 1) : "");
    }
    return lines;
  }

 private:
  struct Uses {
    int count = 0;
    std::string first;
  };

  void check_node(const ModelGraph& graph, const ModelNode& node) {
    const std::string name = qualified_name(node);
    if (!operator_table().entries().contains(name)) {
      const char* reason = reason_for_refusing(node);
      note(reason != nullptr ? text("{} ({})", name, reason) : name, "node", label_of(node));
    }
    const auto check_tensor = [&](const Tensor* tensor) {
      if (tensor != nullptr && !tensor->defined())
        note("a tensor of strings or complex numbers", "node", label_of(node));
    };
    for (const auto& attribute : node.attributes) check_tensor(std::get_if<Tensor>(&attribute.second));
    for (const std::string& input : node.inputs) {
      if (const auto found = graph.initializers.find(input); found != graph.initializers.end())
        check_tensor(&found->second);
    }
    for (const ModelGraph* nested : nested_graphs(node)) check_graph(*nested, output_names(*nested));
  }

  std::map<std::string, Uses> uses_;
};

std::vector<Operand> add_inputs(Builder& b, Session& session) {
  const std::vector<ValueInfo>& declared = session.model.graph.inputs;
  INGOT_CHECK(session.request.ports.size() == declared.size());
  std::vector<Value> values;
  for (std::size_t i = 0; i < declared.size(); ++i) {
    for (int k = 0; k < session.request.ports[i].count; ++k) {
      values.push_back(b.graph().add_input(session.request.types.at(values.size()), declared[i].name));
      if (std::ranges::count(session.request.ties, i, &Tie::input) > 0) session.tied.push_back(values.back());
    }
  }
  std::vector<Operand> operands;
  std::span<Value> rest = values;
  for (std::size_t i = 0; i < declared.size(); ++i) {
    const Port& port = session.request.ports[i];
    for (Value& value : rest.first(port.count)) {
      b.set_origin(value.node->origin);
      value = b.cast(value, declared[i].dtype.value_or(value.dtype()));
    }
    std::span<const Value> own = rest;
    operands.push_back(unflatten(port, own));
    rest = rest.subspan(port.count);
  }
  return operands;
}

std::vector<Port> lower_graph(Session& session) {
  Builder b(session.graph, ref::fold_small);
  const std::vector<std::string> names = wanted_outputs(session.model, session.options);
  const std::vector<Operand> results =
      Scope(session, b).lower(session.model.graph, add_inputs(b, session), names);
  std::vector<Port> ports;
  std::vector<Value> outputs;
  for (std::size_t i = 0; i < names.size(); ++i) {
    const Port& port = ports.emplace_back(flatten(results[i], outputs));
    const auto type = session.options.io_types.find(names[i]);
    if (type == session.options.io_types.end()) continue;
    b.set_origin(std::make_shared<const std::string>(names[i]));
    for (Value& output : std::span(outputs).last(port.count)) output = b.cast(output, type->second);
  }
  session.graph.set_outputs(std::move(outputs));
  return ports;
}

}  // namespace

void require_supported(const Model& model, const Options& options) {
  Shortfalls shortfalls;
  shortfalls.check_graph(model.graph, wanted_outputs(model, options));
  if (const auto opset = model.opsets.find(""); opset != model.opsets.end() && opset->second > newest_opset) {
    shortfalls.note(text("opset {} (the newest known is {})", opset->second, newest_opset), "domain",
                    "ai.onnx");
  }
  if (const std::string report = shortfalls.report(); !report.empty()) {
    fail<UnsupportedError>("{} needs what Ingot does not support:{}", subject_of(model), report);
  }
}

bool has_partial_writes(const Model& model) {
  return std::ranges::any_of(model.graph.nodes, [](const ModelNode& node) {
    return node.op_type.find("Scatter") != std::string::npos || node.op_type == "GroupQueryAttention" ||
           node.op_type == "PagedAttention";
  });
}

Lowered lower(const Model& model, const Options& options, const LoweringRequest& request) {
  Lowered lowered{std::make_shared<Graph>(request.symbols ? request.symbols : std::make_shared<Symbols>())};
  Session session{model, options, request, *lowered.graph, lowered.graph->symbols()->count()};
  const std::string place = model.source.empty() ? "" : model.source + ": ";
  try {
    lowered.ports = lower_graph(session);
  } catch (const NeedsRun&) {
    lowered.is_complete = false;
  } catch (const UnsupportedError& error) {
    throw UnsupportedError(place + error.what());
  } catch (const ModelError& error) {
    if (!session.has_guessed) throw ModelError(place + error.what());
    lowered.is_complete = false;
  }
  lowered.graph->tidy();
  return lowered;
}

std::vector<std::string> supported_operators() {
  std::vector<std::string> names;
  for (const auto& entry : operator_table().entries()) names.push_back(entry.first);
  return names;
}

}  // namespace ingot
