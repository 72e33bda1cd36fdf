// Scale propagation. A concat, a split or a max pool can work on 8-bit codes only if its inputs and outputs
// have one scale and zero point. Walking back from each quantized convolution's input, union-find joins the
// values on both sides of every such node into a family, which gets one encoding and needs no requantization.
#include "quant/sharing.h"

#include <algorithm>

namespace ingot::quant {

bool only_moves(const ModelNode& node) {
  if (is_any(node, {"Resize", "Upsample"})) {
    return attribute_or<std::string>(node, "mode", "nearest") == "nearest" &&
           attribute_or<std::string>(node, "coordinate_transformation_mode", "") != "tf_crop_and_resize";
  }
  if (is_any(node, {"MaxPool"})) return node.outputs.size() == 1;
  return is_any(node, {"Concat", "Split", "Slice", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten",
                       "Identity"});
}

int moved_inputs(const ModelNode& node) {
  return std::min(node.op_type == "Concat" ? std::numeric_limits<int>::max() : 1,
                  static_cast<int>(node.inputs.size()));
}

Families::Families(const ModelGraph& graph, const Links& links, const Names& rounded) {
  const auto head = [&](std::string value) {
    while (family_of.try_emplace(value, value).first->second != value) value = family_of[value];
    return value;
  };
  for (const std::string& value : rounded) head(value);
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    const auto is_member = [&](const std::string& value) { return family_of.contains(value); };
    if (!only_moves(*node) || std::none_of(node->outputs.begin(), node->outputs.end(), is_member)) continue;
    movers.insert(&*node);
    Names linked(node->inputs.begin(), node->inputs.begin() + moved_inputs(*node));
    for (const std::string& output : node->outputs) {
      if (!links.readers(output).empty()) linked.push_back(output);
    }
    const std::string family = head(linked.back());
    for (const std::string& value : linked) family_of[head(value)] = family;
  }
  for (auto& [value, family] : family_of) family = head(value);
}

}  // namespace ingot::quant
