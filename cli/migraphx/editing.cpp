#include "editing.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>
#include <variant>
#include <vector>

#include "data/text.h"
#include "ingot/model_node.h"

namespace ingot::driver {
namespace {

using mgx::fail;
using mgx::Names;
using Values = std::set<std::string>;

mgx::Program with_model(mgx::Program program, Model model, mgx::Parameters parameters) {
  program.main = mgx::Module(std::move(model), std::move(parameters));
  return program;
}

/// Drops the nodes and weights that no output needs, looking no further back than `given`. Returns the values
/// that are read.
Values prune(ModelGraph& graph, const Values& given = {}) {
  Values read;
  for (const ValueInfo& output : graph.outputs) read.insert(output.name);
  std::vector<ModelNode> kept;
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    const auto is_needed = [&](const std::string& name) {
      return read.contains(name) && !given.contains(name);
    };
    if (std::ranges::none_of(node->outputs, is_needed)) continue;
    for (const std::string& name : names_read(*node)) read.insert(name);
    for (std::string& name : kept.emplace_back(std::move(*node)).outputs) {
      if (given.contains(name)) name.clear();
    }
  }
  graph.nodes.assign(kept.rbegin(), kept.rend());
  std::erase_if(graph.initializers, [&](const auto& each) { return !read.contains(each.first); });
  return read;
}

bool holds_sizes(const mgx::Shape& shape) {
  return shape.type() == DType::i64 && shape.elements() <= 64 && shape.rank() == 1;
}

void eliminate_identities(Model& model) {
  std::map<std::string, std::string> originals;
  for (ModelNode& node : model.graph.nodes) {
    for (std::string& name : node.inputs) {
      if (originals.contains(name)) name = originals[name];
    }
    if (node.op_type == "Identity" && node.inputs.size() == 1) originals[node.outputs.at(0)] = node.inputs[0];
  }
  prune(model.graph);
}

/// Quantized weights stay so, and random numbers are not constants.
void propagate_constants(Model& model) {
  Values constants;
  for (const auto& each : model.graph.initializers) constants.insert(each.first);
  std::vector<ModelNode> rest;
  for (const ModelNode& node : model.graph.nodes) {
    const bool may_fold =
        node.domain.empty() && nested_graphs(node).empty() && !node.op_type.starts_with("Random") &&
        node.op_type.find("Sequence") == std::string::npos && !node.op_type.starts_with("Optional") &&
        !mgx::is_among(node.op_type, "Bernoulli DequantizeLinear Dropout Multinomial");
    if (may_fold && std::ranges::all_of(names_read(node),
                                        [&](const std::string& name) { return constants.contains(name); })) {
      constants.insert(node.outputs.begin(), node.outputs.end());
    } else {
      rest.push_back(node);
    }
  }
  Model source = model;
  model.graph.nodes = std::move(rest);
  source.graph.inputs.clear();
  Names wanted;
  for (const std::string& name : prune(model.graph)) {
    if (constants.contains(name) && !model.graph.initializers.contains(name)) wanted.push_back(name);
  }
  if (wanted.empty()) return;
  for (const auto& [name, value] : compile(std::move(source), {.target = "ref", .outputs = wanted}).run({}))
    model.graph.initializers[name] = std::get<Tensor>(value);
}

}  // namespace

mgx::Program as_parsed(const mgx::Program& program) {
  return program.main.is_source() ? program
                                  : with_model(program, to_model(program.main), program.main.parameters());
}

mgx::Program excerpt(const mgx::Program& parsed, std::size_t first, std::size_t end) {
  Model model = parsed.uncompiled("trimming");
  const mgx::Instructions& body = parsed.main.body();
  model.graph.outputs.clear();
  for (const std::string& name : body.at(end - 1)->values) {
    if (!name.empty()) model.graph.outputs.push_back({name});
  }
  if (model.graph.outputs.empty()) fail<OptionError>("the last instruction that is kept has no value");
  // The elements of a tuple come with it.
  while (first > 0 && body[first]->is("get_tuple_elem")) --first;
  mgx::Parameters parameters = parsed.main.parameters();
  Values given;
  for (std::size_t i = 0; i < first; ++i) {
    const mgx::Instruction& each = *body[i];
    if (each.op.name.starts_with('@') || each.is("undefined") || each.is_tuple() || each.shapes.empty() ||
        holds_sizes(each.shape()))
      continue;
    given.insert(each.values[0]);
    parameters.emplace_back(each.values[0], each.shape());
    model.graph.inputs.push_back(mgx::declaration(each.values[0], each.shape()));
  }
  const Values read = prune(model.graph, given);
  if (first > 0) {
    std::erase_if(parameters, [&](const auto& each) { return !read.contains(each.first); });
    std::erase_if(model.graph.inputs, [&](const ValueInfo& input) { return !read.contains(input.name); });
  }
  return with_model(parsed, std::move(model), std::move(parameters));
}

mgx::Program with_outputs(const mgx::Program& program, const Names& values) {
  Model model = program.uncompiled("--output-names");
  mgx::infer_outputs(model, program.main.parameters(), values);  // Refuses a name that the model lacks.
  model.graph.outputs.clear();
  for (const std::string& name : values) model.graph.outputs.push_back({name});
  prune(model.graph);
  return with_model(program, std::move(model), program.main.parameters());
}

/// Integers and scalars stay, since they decide shapes.
mgx::Program with_literals_as_parameters(const mgx::Program& program) {
  constexpr std::int64_t most_scales = 8;
  Model model = program.uncompiled("--replace-literals");
  mgx::Parameters parameters = program.main.parameters();
  std::erase_if(model.graph.initializers, [&](const auto& each) {
    const Tensor& value = each.second;
    if (!value.defined() || !is_float(value.dtype()) ||
        (value.rank() <= 1 && value.elements() <= most_scales))
      return false;
    parameters.emplace_back(each.first, mgx::Shape(value.dtype(), value.shape()));
    model.graph.inputs.push_back(mgx::declaration(each.first, parameters.back().second));
    return true;
  });
  return with_model(program, std::move(model), std::move(parameters));
}

mgx::Program after_pass(const mgx::Program& program, const std::string& pass) {
  Model model = program.uncompiled("a pass");
  if (pass == "dead_code_elimination") {
    prune(model.graph);
  } else if (pass == "eliminate_identity") {
    eliminate_identities(model);
  } else if (pass == "propagate_constant") {
    propagate_constants(model);
  } else {
    fail<UnsupportedError>(
        "the pass '{}' is none of dead_code_elimination, eliminate_identity and propagate_constant: "
        "Ingot's own optimiser runs when it compiles",
        pass);
  }
  return with_model(program, std::move(model), program.main.parameters());
}

}  // namespace ingot::driver
