// Version conversion for writing. A Model's nodes may each have an opset of their own, from inlined functions
// or from quantization, but a file has one for each domain. Older nodes are restated in the newest: mostly an
// attribute becomes a constant input, and a default that has changed is spelt out. A change of meaning that
// has no such restatement is an error.
#include "model/opset_upgrade.h"

#include <algorithm>
#include <utility>

#include "base/check.h"
#include "model/graph_order.h"

namespace ingot {
namespace {

using Opsets = std::map<std::string, int>;
using Integers = std::vector<std::int64_t>;

/// An attribute that became an input.
struct Move {
  std::string_view op_type;
  int since;
  const char* attribute;
  std::size_t input;
};

constexpr Move moves[] = {{"Upsample", 9, "scales", 1},
                          {"Slice", 10, "starts", 1},
                          {"Slice", 10, "ends", 2},
                          {"Slice", 10, "axes", 3},
                          {"TopK", 10, "k", 1},
                          {"Clip", 11, "min", 1},
                          {"Clip", 11, "max", 2},
                          {"Pad", 11, "pads", 1},
                          {"Pad", 11, "value", 2},
                          {"Dropout", 12, "ratio", 1},
                          {"Squeeze", 13, "axes", 1},
                          {"Unsqueeze", 13, "axes", 1},
                          {"Split", 13, "split", 1},
                          {"ReduceSum", 13, "axes", 1},
                          {"ReduceL1", 18, "axes", 1},
                          {"ReduceL2", 18, "axes", 1},
                          {"ReduceLogSum", 18, "axes", 1},
                          {"ReduceLogSumExp", 18, "axes", 1},
                          {"ReduceMax", 18, "axes", 1},
                          {"ReduceMean", 18, "axes", 1},
                          {"ReduceMin", 18, "axes", 1},
                          {"ReduceProd", 18, "axes", 1},
                          {"ReduceSumSquare", 18, "axes", 1}};

/// Changes of meaning that no restating here makes up for.
constexpr std::pair<std::string_view, int> barriers[] = {
    {"Scan", 9}, {"DFT", 20}, {"GridSample", 20}, {"GroupNormalization", 21}};
constexpr int oldest_restated = 7;

Tensor as_tensor(const Attribute& value) {
  if (const auto* list = std::get_if<Integers>(&value))
    return Tensor::from_integers(DType::i64, {std::ssize(*list)}, *list);
  if (const auto* number = std::get_if<std::int64_t>(&value))
    return Tensor::from_integers(DType::i64, {1}, {number, 1});
  if (const auto* number = std::get_if<float>(&value))
    return Tensor::from_doubles(DType::f32, {}, std::vector<double>{*number});
  const auto* list = std::get_if<std::vector<float>>(&value);
  if (list == nullptr) fail<ModelError>("an attribute that should hold numbers does not");
  return Tensor::from_doubles(DType::f32, {std::ssize(*list)},
                              std::vector<double>(list->begin(), list->end()));
}

/// Restates one node of the default domain.
class Upgrade {
 public:
  Upgrade(ModelNode node, int from, int to, std::vector<ModelNode>& nodes)
      : node_(std::move(node)), from_(from), to_(to), nodes_(nodes) {}

  void run() {
    const auto is_barrier = [&](const auto& barrier) { return changed(barrier.first, barrier.second); };
    if (from_ < oldest_restated || std::any_of(std::begin(barriers), std::end(barriers), is_barrier)) {
      fail<UnsupportedError>(
          "node '{}' ({}) is of opset {}, and cannot be written in opset {}, which other nodes need",
          label_of(node_), node_.op_type, from_, to_);
    }
    for (const Move& move : moves) {
      const auto attribute = node_.attributes.find(move.attribute);
      if (!changed(move.op_type, move.since) || attribute == node_.attributes.end()) continue;
      node_.inputs.resize(std::max(node_.inputs.size(), move.input + 1));
      node_.inputs[move.input] =
          add(move.attribute, "Constant", {}, {{"value", as_tensor(attribute->second)}});
      node_.attributes.erase(attribute);
    }
    if (changed("Upsample", 10) || changed("Resize", 11)) restate_resize();
    if (changed("Scatter", 11)) node_.op_type = "ScatterElements";
    if (changed("BatchNormalization", 9)) node_.attributes.erase("spatial");
    if (changed("RoiAlign", 16))
      node_.attributes["coordinate_transformation_mode"] = std::string("output_half_pixel");
    if (changed("Split", 18) && node_.inputs.size() == 1)
      node_.attributes["num_outputs"] = std::ssize(node_.outputs);
    if (changed("Softmax", 13) || changed("LogSoftmax", 13) || changed("Hardmax", 13))
      return restate_softmax();
    nodes_.push_back(std::move(node_));
  }

 private:
  bool changed(std::string_view op_type, int since) const {
    return node_.op_type == op_type && from_ < since && since <= to_;
  }

  std::string add(std::string_view role, std::string op_type, std::vector<std::string> inputs,
                  std::map<std::string, Attribute> attributes = {}) {
    std::string name = text("{}@opset{}/{}", label_of(node_), to_, role);
    nodes_.push_back({name, "", std::move(op_type), std::move(inputs), {name}, std::move(attributes)});
    return name;
  }

  void restate_resize() {
    node_.op_type = "Resize";
    node_.inputs = {node_.inputs.at(0), "", node_.inputs.at(1)};
    node_.attributes["coordinate_transformation_mode"] = std::string("asymmetric");
    node_.attributes["nearest_mode"] = std::string("floor");
  }

  /// These used to work on their axis and all after it, as one.
  void restate_softmax() {
    const Attribute axis = node_.attributes.try_emplace("axis", std::int64_t{1}).first->second;
    if (const auto* number = std::get_if<std::int64_t>(&axis); number != nullptr && *number == -1)
      return nodes_.push_back(std::move(node_));
    const std::string shape = add("shape", "Shape", node_.inputs);
    const std::string rows =
        add("result", node_.op_type, {add("rows", "Flatten", node_.inputs, {{"axis", axis}})});
    nodes_.push_back({node_.name, "", "Reshape", {rows, shape}, node_.outputs});
  }

  ModelNode node_;
  int from_;
  int to_;
  std::vector<ModelNode>& nodes_;
};

void find_newest(const ModelGraph& graph, Opsets& newest) {
  for (const ModelNode& node : graph.nodes) {
    newest[node.domain] = std::max(newest[node.domain], node.opset.value_or(1));
    for (const ModelGraph* nested : nested_graphs(node)) find_newest(*nested, newest);
  }
}

ModelGraph upgraded(ModelGraph graph, const Opsets& declared, const Opsets& newest) {
  for (ModelNode& node : std::exchange(graph.nodes, {})) {
    for (auto& attribute : node.attributes) {
      if (auto* nested = std::get_if<std::shared_ptr<const ModelGraph>>(&attribute.second))
        *nested = std::make_shared<const ModelGraph>(upgraded(**nested, declared, newest));
    }
    const int to = newest.at(node.domain);
    const int from =
        std::exchange(node.opset, std::nullopt).value_or(declared.contains("") ? declared.at("") : to);
    // Identity is the same in every opset.
    if (node.domain.empty() && from < to && node.op_type != "Identity") {
      Upgrade(std::move(node), from, to, graph.nodes).run();
    } else {
      graph.nodes.push_back(std::move(node));
    }
  }
  return graph;
}

}  // namespace

Model with_uniform_opsets(Model model) {
  const Opsets declared = model.opsets;
  find_newest(model.graph, model.opsets);
  model.graph = upgraded(std::move(model.graph), declared, model.opsets);
  return model;
}

}  // namespace ingot
