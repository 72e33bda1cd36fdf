// The builder keeps a stack of open graphs and one table of the values in scope, each with the depth of the
// graph that defines it. A node may read only what is in the table and define only what is not, so the graph
// is in SSA form and topological order by construction, and a mistake is reported by the call that makes it.
#include "ingot/model_builder.h"

#include <deque>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "base/check.h"
#include "ingot/model_node.h"

namespace ingot {
namespace {

ValueInfo tensor_info(std::string name, DType dtype, const std::vector<ModelBuilder::Axis>& shape) {
  return {std::move(name), dtype, std::vector<DeclaredDim>(shape.begin(), shape.end())};
}

void check_declaration(const char* role, const ValueInfo& info) {
  if (info.name.empty()) fail<ModelError>("an {} needs a name", role);
  if (!info.shape) return;
  for (const DeclaredDim& axis : *info.shape) {
    if (axis.size.value_or(0) < 0) {
      fail<ModelError>("{} '{}' has an axis of size {}: name a symbol for a size that varies", role,
                       info.name, *axis.size);
    }
  }
}

void check_attribute(const ModelNode& node, const std::string& name, const Attribute& value) {
  const auto* graph = std::get_if<std::shared_ptr<const ModelGraph>>(&value);
  const auto* tensor = std::get_if<Tensor>(&value);
  if ((graph != nullptr && *graph == nullptr) || (tensor != nullptr && !tensor->defined()))
    fail<ModelError>("the attribute '{}' of node '{}' holds nothing", name, label_of(node));
  if (node.attributes.contains(name))
    fail<ModelError>("node '{}' is given the attribute '{}' twice", label_of(node), name);
}

}  // namespace

struct ModelBuilder::State {
  struct Scope {
    ModelGraph graph;
    std::unordered_set<std::string> outputs;
  };

  /// Its graph is in the first scope.
  Model model;
  int opset = default_opset;
  std::string prefix;
  std::deque<Scope> scopes;
  std::unordered_map<std::string, std::size_t> depth_of;
  /// Every name of a value or a node, in scope or not, and those that `fresh` has given out.
  std::unordered_set<std::string> taken;
  /// The last number that `fresh` tried for each hint, which keeps it from counting up again.
  std::unordered_map<std::string, int> repeats;

  std::size_t depth() const { return scopes.size() - 1; }

  void reserve_names(const ModelGraph& graph) {
    for (const ValueInfo& input : graph.inputs) taken.insert(input.name);
    for (const auto& initializer : graph.initializers) taken.insert(initializer.first);
    for (const ModelNode& node : graph.nodes) {
      taken.insert(node.outputs.begin(), node.outputs.end());
      reserve_names(node);
    }
  }

  void reserve_names(const ModelNode& node) {
    taken.insert(node.name);
    for (const ModelGraph* nested : nested_graphs(node)) reserve_names(*nested);
  }

  void require_new(const char* role, const std::string& name) const {
    if (depth_of.contains(name)) fail<ModelError>("{} '{}' has the name of an earlier value", role, name);
  }

  void require_known(const char* role, const std::string& reader, const std::string& value) const {
    if (depth_of.contains(value)) return;
    fail<ModelError>("{} '{}' reads '{}', which is not defined in its graph or in one around it", role,
                     reader, value);
  }

  void define(const std::string& name, std::size_t at_depth) {
    if (name.empty()) return;
    depth_of.emplace(name, at_depth);
    taken.insert(name);
  }

  void forget_outputs(const std::vector<ModelNode>& nodes) {
    for (const ModelNode& node : nodes) {
      for (const std::string& name : node.outputs) depth_of.erase(name);
    }
  }

  ModelGraph close_scope() {
    ModelGraph graph = std::move(scopes.back().graph);
    scopes.pop_back();
    for (const ValueInfo& input : graph.inputs) depth_of.erase(input.name);
    forget_outputs(graph.nodes);
    return graph;
  }

  void require_outermost(const char* call) const {
    if (depth() > 0) fail<ModelError>("{} cannot be called inside a subgraph", call);
  }

  ModelNode make_node(std::string name, Names outputs, std::string_view op_type, Names inputs,
                      Attributes attributes) const {
    const std::size_t dot = op_type.rfind('.');
    ModelNode node = {.name = std::move(name),
                      .domain = std::string(op_type.substr(0, dot == op_type.npos ? 0 : dot)),
                      .op_type = std::string(op_type.substr(dot == op_type.npos ? 0 : dot + 1)),
                      .inputs = std::move(inputs),
                      .outputs = std::move(outputs)};
    if (node.domain == "ai.onnx") node.domain.clear();
    const auto imported = model.opsets.find("");
    if (node.domain.empty() && imported != model.opsets.end() && imported->second != opset)
      node.opset = opset;
    for (auto& [key, value] : attributes) {
      check_attribute(node, key, value);
      if (auto* tensor = std::get_if<Tensor>(&value)) *tensor = tensor->to_host().dense();
      node.attributes.emplace(std::move(key), std::move(value));
    }
    return node;
  }
};

ModelBuilder::ModelBuilder(int opset) : ModelBuilder(Model{.opsets = {{"", opset}}}) {}

ModelBuilder::ModelBuilder(Model model, std::optional<int> opset) : state_(std::make_unique<State>()) {
  State& s = *state_;
  s.opset = opset.value_or(model.opsets.contains("") ? model.opsets.at("") : default_opset);
  if (s.opset < 1) fail<ModelError>("the opset is {}, but must be 1 or more", s.opset);
  State::Scope& scope = s.scopes.emplace_back(State::Scope{std::exchange(model.graph, {})});
  s.model = std::move(model);
  s.reserve_names(scope.graph);
  for (const ValueInfo& input : scope.graph.inputs) s.define(input.name, 0);
  for (const auto& initializer : scope.graph.initializers) s.define(initializer.first, 0);
  for (const ModelNode& node : scope.graph.nodes) {
    for (const std::string& name : node.outputs) s.define(name, 0);
  }
  for (const ValueInfo& output : scope.graph.outputs) scope.outputs.insert(output.name);
}

ModelBuilder::ModelBuilder(ModelBuilder&&) noexcept = default;
ModelBuilder& ModelBuilder::operator=(ModelBuilder&&) noexcept = default;
ModelBuilder::~ModelBuilder() = default;

ModelBuilder::State& ModelBuilder::state() {
  if (!state_) fail<ModelError>("this builder has handed its model over: give that to a new one to append");
  return *state_;
}

void ModelBuilder::import_domain(const std::string& domain, int version) {
  if (domain.empty() || domain == "ai.onnx")
    fail<ModelError>("the version of ONNX's own domain is the opset that the builder is made with");
  if (version < 1) fail<ModelError>("the version of '{}' is {}, but must be 1 or more", domain, version);
  state().model.opsets[domain] = version;
}

void ModelBuilder::set_prefix(std::string prefix) { state().prefix = std::move(prefix); }

std::string ModelBuilder::fresh(const std::string& hint) {
  State& s = state();
  std::string name = hint;
  while (name.empty() || !s.taken.insert(name).second) name = text("{}_{}", hint, ++s.repeats[hint]);
  return name;
}

std::string ModelBuilder::input(std::string name, DType dtype, const std::vector<Axis>& shape) {
  return input(tensor_info(std::move(name), dtype, shape));
}

std::string ModelBuilder::input(ValueInfo info) {
  State& s = state();
  check_declaration("input", info);
  s.require_new("input", info.name);
  s.define(info.name, s.depth());
  return s.scopes.back().graph.inputs.emplace_back(std::move(info)).name;
}

void ModelBuilder::output(const std::string& value) { output(value, value); }

void ModelBuilder::output(std::string name, const std::string& value) {
  output(ValueInfo{.name = std::move(name)}, value);
}

void ModelBuilder::output(std::string name, const std::string& value, DType dtype,
                          const std::vector<Axis>& shape) {
  output(tensor_info(std::move(name), dtype, shape), value);
}

void ModelBuilder::output(ValueInfo info, const std::string& value) {
  State& s = state();
  State::Scope& scope = s.scopes.back();
  check_declaration("output", info);
  s.require_known("output", info.name, value);
  const bool is_repeated = scope.outputs.contains(info.name);
  // A subgraph's outputs go by position, and ONNX wants each to be a distinct value of that graph.
  if (s.depth() > 0 && info.name == value && (is_repeated || s.depth_of.at(value) != s.depth())) {
    info.name = fresh(value);
  } else if (is_repeated) {
    fail<ModelError>("the graph already has an output '{}'", info.name);
  }
  if (info.name != value) {
    s.require_new("output", info.name);
    append(s.make_node(info.name, {info.name}, "Identity", {value}, {}));
  }
  scope.outputs.insert(info.name);
  scope.graph.outputs.push_back(std::move(info));
}

std::string ModelBuilder::weight(std::string name, const Tensor& tensor) {
  State& s = state();
  if (name.empty()) fail<ModelError>("a weight needs a name");
  if (!tensor.defined()) fail<ModelError>("weight '{}' holds nothing", name);
  s.require_new("weight", name);
  graph().initializers.emplace(name, tensor.to_host().dense());
  s.define(name, 0);
  return name;
}

std::string ModelBuilder::constant(const Tensor& tensor, const std::string& hint) {
  return weight(fresh(hint), tensor);
}

std::string ModelBuilder::scalar(double number, DType dtype) {
  return constant(Tensor::from_doubles(dtype, {}, {&number, 1}), "scalar");
}

std::string ModelBuilder::integers(const std::vector<std::int64_t>& numbers) {
  return constant(Tensor::from_integers(DType::i64, {std::ssize(numbers)}, numbers), "integers");
}

std::string ModelBuilder::node(std::string_view op_type, Names inputs, Attributes attributes,
                               const std::string& name) {
  return node(1, op_type, std::move(inputs), std::move(attributes), name)[0];
}

ModelBuilder::Names ModelBuilder::node(std::size_t count, std::string_view op_type, Names inputs,
                                       Attributes attributes, const std::string& name) {
  State& s = state();
  const std::string hint = s.prefix + (name.empty() ? std::string(op_type) : name);
  Names outputs(count);
  for (std::string& output : outputs) output = fresh(hint);
  append(s.make_node(name.empty() && count > 0 ? outputs[0] : hint, outputs, op_type, std::move(inputs),
                     std::move(attributes)));
  return outputs;
}

void ModelBuilder::node_into(Names outputs, std::string_view op_type, Names inputs, Attributes attributes,
                             const std::string& name) {
  State& s = state();
  std::string label = s.prefix + name;
  if (name.empty() && !s.prefix.empty()) label = fresh(label + std::string(op_type));
  append(
      s.make_node(std::move(label), std::move(outputs), op_type, std::move(inputs), std::move(attributes)));
}

std::shared_ptr<const ModelGraph> ModelBuilder::subgraph(const std::function<void()>& body) {
  State& s = state();
  s.scopes.emplace_back();
  try {
    body();
  } catch (...) {
    s.close_scope();
    throw;
  }
  return std::make_shared<const ModelGraph>(s.close_scope());
}

std::vector<ModelNode> ModelBuilder::take_nodes() {
  State& s = state();
  s.require_outermost("take_nodes");
  s.forget_outputs(graph().nodes);
  return std::exchange(graph().nodes, {});
}

void ModelBuilder::append(ModelNode node) {
  State& s = state();
  const std::string label = label_of(node);
  if (node.op_type.empty()) fail<ModelError>("node '{}' has no operator", label);
  if (node.outputs.empty()) fail<ModelError>("node '{}' has no outputs", label);
  for (const std::string& value : names_read(node)) s.require_known("node", label, value);
  std::unordered_set<std::string_view> own;
  for (const std::string& name : node.outputs) {
    if (!name.empty() && (s.depth_of.contains(name) || !own.insert(name).second))
      fail<ModelError>("node '{}' defines '{}', which is the name of an earlier value", label, name);
  }
  for (const std::string& name : node.outputs) s.define(name, s.depth());
  s.reserve_names(node);
  if (!node.opset) s.model.opsets.try_emplace(node.domain, node.domain.empty() ? s.opset : 1);
  s.scopes.back().graph.nodes.push_back(std::move(node));
}

ModelGraph& ModelBuilder::graph() { return state().scopes.front().graph; }

Model ModelBuilder::build() {
  state().require_outermost("build");
  Model model = std::move(state_->model);
  model.graph = std::move(graph());
  state_.reset();
  return model;
}

}  // namespace ingot
