#pragma once

#include <functional>

#include "ir/ops.h"

namespace ingot {

/// Visits each Dim among the attributes of `op`, but not those inside its subgraphs.
void for_each_dim(Op& op, const std::function<void(Dim&)>& visit);

/// Whether the expression holds the symbol of that number.
bool reads_symbol(const Dim& dim, int symbol);

}  // namespace ingot
