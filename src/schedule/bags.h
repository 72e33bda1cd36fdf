#pragma once

#include <vector>

#include "schedule/region.h"

namespace ingot {

bool is_bag(const Step& step);

/// Puts off whatever reads an embedding bag until after the later bags that do not need it, so that they can
/// share a launch.
void put_bags_together(Schedule& schedule);

/// The embedding bags that are of one kind, and of which none reads another. Their sizes may differ.
std::vector<Region> bag_regions(const Dataflow& flow);

}  // namespace ingot
