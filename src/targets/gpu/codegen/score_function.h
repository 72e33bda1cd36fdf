#pragma once

#include <span>
#include <string>

#include "ir/ops.h"
#include "schedule/view.h"

namespace ingot::gpu {

/// Defines the `Function` of an attention kernel's Config, which kernels/matrix/attention_rules.cuh
/// describes. Its members are a ScoreTerm for each of `terms`. With `quick`, results need only be good for 16
/// bits.
std::string score_function_text(const ScoreFunction& function, std::span<const View> terms, bool quick);

}  // namespace ingot::gpu
