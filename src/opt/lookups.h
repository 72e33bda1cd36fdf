#pragma once

#include "ir/graph.h"
#include "opt/rewrite.h"

namespace ingot::opt {

/// Simplifies EmbeddingBag.
Rules bag_rules();

/// Where a Concat joins several lookups in tables, each a Gather that may be summed or averaged, makes them
/// EmbeddingBags. It takes a tidy graph and leaves it tidy, and returns whether it changed anything.
bool lookups_as_bags(Graph& graph);

}  // namespace ingot::opt
