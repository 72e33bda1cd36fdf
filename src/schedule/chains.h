#pragma once

#include <optional>
#include <span>
#include <vector>

#include "schedule/region.h"

namespace ingot {

/// Small steps that depend on one another only within each of some rows, such as a batch's tokens. So one
/// thread block can take a row through them all.
struct Chain {
  /// It divides the leading axis of each step.
  Dim rows;
  /// Positions among the steps, in rising order.
  std::vector<int> steps;
  /// For each of those, the most steps in a line that it depends on.
  std::vector<int> depths;
};

/// Runs of small loops and Updates.
std::vector<Region> chain_regions(const Dataflow& flow);

/// The parts of such a region, as chains that are independent of one another.
std::vector<Chain> chains_of(std::span<const Step> steps);

/// The points of a loop, or the elements of an Update's rows.
const Shape& points_of(const Step& step);

}  // namespace ingot
