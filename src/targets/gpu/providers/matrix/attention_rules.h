#pragma once

#include <string>

#include "ir/ops.h"

namespace ingot::gpu {

/// The members of a kernel's Config that kernels/matrix/attention_rules.cuh reads.
std::string attention_rules_text(const op::Attention& attention);

}  // namespace ingot::gpu
