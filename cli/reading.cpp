#include <algorithm>

#include "commands.h"
#include "ingot/inspect.h"
#include "ingot/model_node.h"
#include "output.h"
#include "session.h"

namespace ingot::cli {
namespace {

Json shape_of(const ValueInfo& value) {
  if (!value.shape) return {};
  Json::List sizes;
  for (const DeclaredDim& dim : *value.shape)
    sizes.push_back(dim.size ? Json(*dim.size) : dim.name.empty() ? Json() : Json(dim.name));
  return sizes;
}

Json show_values(const char* role, const std::vector<ValueInfo>& values) {
  Json::List listed;
  for (const ValueInfo& value : values) {
    print("{} {}: {}", role, value.name, type_text(value));
    listed.emplace_back(Json::Fields{{"name", value.name},
                                     {"dtype", value.dtype ? Json(to_string(*value.dtype)) : Json()},
                                     {"shape", shape_of(value)},
                                     {"is_sequence", value.is_sequence},
                                     {"is_optional", value.is_optional}});
  }
  return listed;
}

Json::Fields show_interface(const Source& source) {
  Json::Fields fields = {{"inputs", show_values("input", inputs_of(source.model, source.options))},
                         {"outputs", show_values("output", outputs_of(source.model, source.options))}};
  if (!source.options.state.empty())
    fields.emplace_back("state", show_values("state", state_inputs_of(source.model, source.options)));
  return fields;
}

struct Census {
  std::map<std::string, std::int64_t> operators;
  std::int64_t weight_bytes = 0;

  void add(const ModelGraph& graph) {
    for (const auto& [name, tensor] : graph.initializers) weight_bytes += tensor.bytes();
    for (const ModelNode& node : graph.nodes) {
      ++operators[operator_name(node)];
      for (const ModelGraph* nested : nested_graphs(node)) add(*nested);
    }
  }
};

Json show_nodes(const ModelGraph& graph, const std::string& indent) {
  Json::List listed;
  for (const ModelNode& node : graph.nodes) {
    const std::string name = operator_name(node);
    print("{}{} = {}({}){}", indent, joined(node.outputs), name, joined(node.inputs),
          node.name.empty() ? "" : "  # " + node.name);
    Json::List graphs;
    for (const ModelGraph* nested : nested_graphs(node)) {
      print("{}  graph {}:", indent, nested->name);
      graphs.push_back(show_nodes(*nested, indent + "    "));
    }
    listed.emplace_back(Json::Fields{{"name", node.name},
                                     {"op_type", name},
                                     {"inputs", node.inputs},
                                     {"outputs", node.outputs},
                                     {"graphs", graphs}});
  }
  return listed;
}

}  // namespace

Result read_command(const Arguments& arguments) {
  const Source source = read_source(arguments);
  Json::Fields fields = show_interface(source);
  Json::Fields opsets;
  for (const auto& [domain, version] : source.model.opsets) {
    opsets.emplace_back(domain.empty() ? "ai.onnx" : domain, version);
    print("opset {}: {}", opsets.back().first, version);
  }
  Census census;
  census.add(source.model.graph);
  print("weights: {:.1f} MiB", static_cast<double>(census.weight_bytes) / (1 << 20));
  const std::vector<std::string> supported = supported_operators();
  Json::Fields operators;
  std::vector<std::string> unsupported;
  for (const auto& [name, count] : census.operators) {
    const bool is_supported = std::ranges::binary_search(supported, name);
    print("{:>7} {}{}", count, name, is_supported ? "" : "  NOT SUPPORTED");
    operators.emplace_back(name, count);
    if (!is_supported) unsupported.push_back(name);
  }
  fields.insert(fields.end(), {{"opsets", opsets},
                               {"weight_bytes", census.weight_bytes},
                               {"operators", operators},
                               {"unsupported", unsupported}});
  if (!arguments.is_brief) fields.emplace_back("nodes", show_nodes(source.model.graph, ""));
  return {fields};
}

Result params_command(const Arguments& arguments) { return {show_interface(read_source(arguments))}; }

Result onnx_command(const Arguments& /*arguments*/) {
  const std::vector<std::string> names = supported_operators();
  write_line(joined(names, "\n"));
  return {{{"operators", names}}};
}

}  // namespace ingot::cli
