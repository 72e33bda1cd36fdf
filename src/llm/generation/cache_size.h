#pragma once

#include <cstdint>

#include "ingot/llm.h"
#include "llm/architecture/decoder.h"
#include "llm/generation/scheduler.h"

namespace ingot::llm {

/// The bytes that a new allocation could have: on the device, or with none on the host, within its cgroup.
std::int64_t free_memory(Device* device);

/// The size of the KV cache and of a step, for a decoder whose weights are yet to be put in `free_bytes`.
/// Throws an OutOfMemoryError if the cache cannot hold one page, or the `max_context` that was asked for.
Capacity choose_capacity(const Decoder& decoder, std::int64_t page_size, const LLMOptions& options,
                         bool on_gpu, std::int64_t free_bytes);

}  // namespace ingot::llm
