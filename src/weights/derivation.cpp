#include "weights/derivation.h"

#include <memory>
#include <unordered_map>
#include <utility>

#include "weights/recipe.h"

namespace ingot {
namespace {

using Replacements = std::unordered_map<const Recipe*, std::shared_ptr<const Recipe>>;

/// The same transforms over the replacements, to which it adds those that it makes. Nothing if it reaches a
/// source that has none.
std::optional<std::vector<Weight>> replaced(std::span<const Weight> weights, Replacements& replacements) {
  std::vector<Weight> results;
  for (const Weight& weight : weights) {
    const Recipe& recipe = *weight.recipe();
    if (!replacements.contains(&recipe)) {
      auto operands = recipe.operands.empty() ? std::nullopt : replaced(recipe.operands, replacements);
      if (!operands) return std::nullopt;
      replacements[&recipe] =
          std::make_shared<const Recipe>(recipe.name, *std::move(operands), recipe.transform);
    }
    results.push_back(weight.over(replacements[&recipe]));
  }
  return results;
}

}  // namespace

std::optional<Derivation> Derivation::of(std::span<const Weight> results, std::span<const Weight> origins) {
  Derivation derivation;
  Replacements placeholders;
  for (const Weight& origin : origins) {
    std::shared_ptr<const Recipe>& placeholder = placeholders[origin.recipe().get()];
    if (!placeholder) placeholder = std::make_shared<const Recipe>(Tensor());
    derivation.origins_.push_back(origin.over(placeholder));
  }
  std::optional<std::vector<Weight>> emptied = replaced(results, placeholders);
  if (!emptied) return std::nullopt;
  derivation.results_ = *std::move(emptied);
  return derivation;
}

std::optional<std::vector<Weight>> Derivation::applied_to(std::span<const Weight> origins) const {
  if (origins.size() != origins_.size()) return std::nullopt;
  Replacements replacements;
  for (std::size_t i = 0; i < origins.size(); ++i) {
    const Weight& first = origins_[i];
    const Weight& other = origins[i];
    if (replacements.emplace(first.recipe().get(), other.recipe()).first->second != other.recipe() ||
        first.dtype() != other.dtype() || first.shape() != other.shape() ||
        first.strides() != other.strides() || first.offset() != other.offset()) {
      return std::nullopt;
    }
  }
  return replaced(results_, replacements);
}

}  // namespace ingot
