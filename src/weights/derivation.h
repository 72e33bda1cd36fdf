#pragma once

#include <optional>
#include <span>
#include <vector>

#include "weights/weight.h"

namespace ingot {

/// The transforms that lead from some weights to others, kept without any elements so that they can be
/// applied to new ones.
class Derivation {
 public:
  /// Nothing if a result reads anything but the `origins`.
  static std::optional<Derivation> of(std::span<const Weight> results, std::span<const Weight> origins);

  /// The results for other origins. Nothing unless those lie in memory as the first did.
  std::optional<std::vector<Weight>> applied_to(std::span<const Weight> origins) const;

 private:
  /// Views of placeholders, and transforms of those.
  std::vector<Weight> origins_;
  std::vector<Weight> results_;
};

}  // namespace ingot
