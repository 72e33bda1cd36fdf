#pragma once

#include "lower/context.h"

namespace ingot::lowering {

/// If the node is a Loop over bags, as one of PyTorch's exporters writes an EmbeddingBag, sets its outputs
/// from an op::EmbeddingBag and returns true.
bool lower_as_embedding_bag(Context& c);

}  // namespace ingot::lowering
