#pragma once

#include <cstdint>
#include <functional>

namespace ingot {

/// Calls `body(begin, end)` on pieces that together cover [0, count), on OpenMP's threads. Each piece but the
/// last has at least `grain` items, and pieces are handed out as threads come free. An exception from a piece
/// is rethrown here, and pieces that have not begun by then are left out.
void parallel_for(std::int64_t count, std::int64_t grain,
                  const std::function<void(std::int64_t, std::int64_t)>& body);

}  // namespace ingot
