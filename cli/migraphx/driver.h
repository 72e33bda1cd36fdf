// The command when it is run as migraphx-driver, whose flags then mean what they do in MIGraphX.
#pragma once

#include <string>
#include <vector>

namespace ingot::driver {

/// Returns the exit status: 1 if a verification fails, and 2 for an error.
int run(const std::vector<std::string>& words);

}  // namespace ingot::driver
