// Questions about one node of a Model.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "ingot/model.h"

namespace ingot {

/// What errors, profiles and `keep_float` call the node: its name or, if it has none, its operator and first
/// output.
std::string label_of(const ModelNode& node);

/// The graphs among the node's attributes.
std::vector<const ModelGraph*> nested_graphs(const ModelNode& node);

/// The node's inputs that are present, then the values that its nested graphs read from outside them.
std::vector<std::string> names_read(const ModelNode& node);

/// `fallback` if the node lacks the attribute, or has it in another type.
template <class T>
T attribute_or(const ModelNode& node, const std::string& name, T fallback) {
  const auto found = node.attributes.find(name);
  const T* value = found != node.attributes.end() ? std::get_if<T>(&found->second) : nullptr;
  return value != nullptr ? *value : std::move(fallback);
}

}  // namespace ingot
