#pragma once

#include <span>
#include <vector>

#include "ir/ops.h"

namespace ingot::ref {

/// An attention's function at all of the float32 `scores`: its new scores and its biases, or else the old
/// scores and zeros.
std::vector<Tensor> evaluate_score_function(const ScoreFunction& function, const Tensor& scores,
                                            std::span<const Tensor> terms);

}  // namespace ingot::ref
