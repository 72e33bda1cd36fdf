#include "schedule/concats.h"

#include <algorithm>
#include <cstddef>
#include <functional>
#include <span>
#include <unordered_map>
#include <utility>
#include <vector>

namespace ingot {
namespace {

/// A value's place among the parts of a Concat.
struct Place {
  const Node* concat;
  std::size_t part;
  Dim start;
};

bool starts_at(const Node& inner, const Place& place, const Fusion& fusion) {
  const Node& outer = *place.concat;
  const auto rest = std::span(outer.inputs).subspan(place.part);
  return inner.op == outer.op && inner.inputs.size() <= rest.size() &&
         std::ranges::equal(inner.inputs, rest.first(inner.inputs.size())) &&
         order_of(fusion.roles[inner.id].layout) == order_of(fusion.roles[outer.id].layout);
}

}  // namespace

std::vector<ContainedConcat> contained_concats(const Fusion& fusion) {
  std::vector<const Node*> concats;
  for (const Group& group : fusion.groups) {
    if (group.members[0]->as<op::Concat>() != nullptr) concats.push_back(group.members[0]);
  }
  std::ranges::stable_sort(concats, std::greater(), [](const Node* node) { return node->inputs.size(); });

  std::vector<ContainedConcat> contained;
  // Only a value's first place can spare it a copy.
  std::unordered_map<Value, Place> places;
  for (const Node* concat : concats) {
    const auto known = places.find(concat->inputs[0]);
    if (known != places.end() && starts_at(*concat, known->second, fusion)) {
      contained.push_back({concat, known->second.concat, known->second.start});
      continue;
    }
    Dim start = 0;
    for (std::size_t i = 0; i < concat->inputs.size(); ++i) {
      places.try_emplace(concat->inputs[i], Place{concat, i, start});
      start += concat->inputs[i].dim(concat->as<op::Concat>()->axis);
    }
  }
  return contained;
}

}  // namespace ingot
