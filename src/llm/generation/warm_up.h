#pragma once

#include <span>

#include "ingot/llm.h"
#include "llm/generation/scheduler.h"

namespace ingot::llm {

/// See `LLM::warmup`. It works through the public interface alone.
void warm_up(const LLM& model, const Capacity& capacity, bool on_gpu, std::span<const Sampling> samplings);

}  // namespace ingot::llm
