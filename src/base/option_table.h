#pragma once

#include <algorithm>

#include "ingot/option_table.h"

namespace ingot {

/// The option's range, as far as an `Integer` reaches.
template <class Integer>
std::pair<Integer, Integer> range_of(const OptionInfo& option) {
  const auto most = std::min<std::uint64_t>(option.range.most, std::numeric_limits<Integer>::max());
  return {static_cast<Integer>(option.range.least), static_cast<Integer>(most)};
}

/// Returns `options`, or throws an OptionError for a number outside its option's range.
const Options& checked(const Options& options);

}  // namespace ingot
