// MIGraphX's JSON, in which a word needs no quotes: {axes: [1, 2], mode: nearest}. The words nan and inf are
// numbers.
#pragma once

#include <string_view>
#include <vector>

#include "data/shape.h"
#include "dialect/rewriter.h"

namespace ingot::mgx {

Attributes parse_attributes(std::string_view text);
/// A size, {min: 1, max: 4, optimals: [2]}, or a list of those.
std::vector<Range> parse_ranges(std::string_view text);

}  // namespace ingot::mgx
