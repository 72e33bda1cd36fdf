#pragma once

#include <string_view>

#include "ir/graph.h"
#include "opt/range/ranges.h"

namespace ingot::opt {

constexpr std::string_view small_inputs_alarm = "the inputs' scale";

/// A model with no bias and no norm, such as a filter, gives results as small as its inputs, and no single
/// element shows that all of them have underflowed. For such a model this appends outputs that are of no
/// use, but whose computing finds the largest in each row of `ranges.scaled_inputs`, and raises
/// `small_inputs_alarm`. So a loud row hides no quiet one. Returns whether it did.
bool watch_input_scale(Graph& graph, const Ranges& ranges);

}  // namespace ingot::opt
