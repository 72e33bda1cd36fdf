#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "ingot/program.h"

namespace ingot::cli {

/// Gives the samples in the files and folders of --calibration, reading one file at a time. Arrays with one
/// more axis than their inputs, or with several times an input's fixed batch, are stacks of samples.
std::function<std::optional<Inputs>()> read_samples(const std::vector<std::string>& paths,
                                                    const std::vector<ValueInfo>& inputs);

}  // namespace ingot::cli
