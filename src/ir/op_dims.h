#pragma once

#include <functional>

#include "ir/ops.h"

namespace ingot {

/// Visits each Dim among the attributes of `op`, but not those inside its subgraphs.
void for_each_dim(Op& op, const std::function<void(Dim&)>& visit);

/// Two Dims have the same text only if they are the same function of the symbols' numbers, even where they
/// belong to two lowerings.
std::string exact_text(const Dim& dim);

/// Whether the expression holds the symbol of that number.
bool reads_symbol(const Dim& dim, int symbol);

}  // namespace ingot
