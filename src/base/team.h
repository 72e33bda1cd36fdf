#pragma once

#include <cstddef>
#include <functional>

namespace ingot {

/// Calls `step` for each number below `count`, in order and on this thread. Once a step has shared out work,
/// OpenMP's threads stand by for the rest, so that a `parallel_for` need not wake them or wait for idle ones.
/// A step that opens a parallel region of its own would get one thread.
void run_with_team(std::size_t count, const std::function<void(std::size_t)>& step);

/// Calls `work` on this thread, and on any number of the others at once. It must not throw.
void share_with_team(const std::function<void()>& work);

/// Whether `share_with_team` would have other threads.
bool has_team();

}  // namespace ingot
