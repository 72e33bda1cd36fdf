#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "ir/graph.h"

namespace ingot::compiler {

/// All that a target may decide by, when it compiles a plan's stages: their graphs and the guards so far,
/// without the elements of constants that have several.
///
/// The optimiser decides much by the values of weights: it drops x * 1, merges equal constants and proves
/// ranges. Rather than record each such decision, new weights are optimised too. If that leads to an equal
/// form, every decision has come out the same, and the same kernels are right for them.
class PlanForm {
 public:
  PlanForm(std::span<const std::shared_ptr<const Graph>> stages, std::shared_ptr<const Symbols> symbols);

  bool equals(const PlanForm& other) const { return digest_ == other.digest_ && ops_ == other.ops_; }
  /// Those of the lowering that it was taken from.
  const Symbols& symbols() const { return *symbols_; }

 private:
  /// With samples for their Dims, and without the constants.
  std::vector<Op> ops_;
  /// Of all the rest.
  std::string digest_;
  std::shared_ptr<const Symbols> symbols_;
};

}  // namespace ingot::compiler
