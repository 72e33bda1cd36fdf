#pragma once

#include <optional>
#include <vector>

#include "ir/graph.h"

namespace ingot::compiler {

/// Shows that row r of each output depends only on row r of the inputs, and not on how many rows there are.
/// The symbols in `batch_symbols` all count the rows, and are guarded to be equal. Gives, for each output,
/// the axis of its rows, or -1 if it does not depend on the batch. Gives nothing if it finds no proof.
std::optional<std::vector<int>> independent_rows(const Graph& graph, const std::vector<int>& batch_symbols);

}  // namespace ingot::compiler
