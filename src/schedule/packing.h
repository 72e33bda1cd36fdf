#pragma once

#include <cstdint>
#include <vector>

#include "schedule/schedule.h"

namespace ingot {

/// Where each scratch buffer lies in one arena, for one request's sizes.
struct Packing {
  /// By buffer number: a multiple of 256 bytes, or -1 for a buffer that is not scratch or that no step uses.
  std::vector<std::int64_t> offsets;
  std::int64_t bytes = 0;
  /// The most bytes alive at once, which no packing can beat.
  std::int64_t live_bytes = 0;
  /// The bytes alive during each step.
  std::vector<std::int64_t> live_by_step;
};

/// Buffers share memory only if the schedule's order finishes with one before it starts on the other.
Packing pack_scratch(const Schedule& schedule, Bindings bindings);

/// For each step, the earlier steps that it must wait for, given the memory that they share under `packing`.
/// Waits that follow from others are left out.
std::vector<std::vector<int>> step_dependencies(const Schedule& schedule, const Packing& packing,
                                                Bindings bindings);

/// For each step, the earlier steps whose results it reads.
std::vector<std::vector<int>> step_sources(const Schedule& schedule);

}  // namespace ingot
