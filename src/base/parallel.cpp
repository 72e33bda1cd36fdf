#include "base/parallel.h"

#include <omp.h>
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <exception>
#include <functional>

#include "base/check.h"
#include "base/team.h"

namespace ingot {
namespace {

/// A forked child would wait for ever on threads that it lacks. So the pool ends first, and each side makes a
/// new one.
[[maybe_unused]] const int survives_forks =
    pthread_atfork([] { omp_pause_resource_all(omp_pause_soft); }, nullptr, nullptr);

}  // namespace

void parallel_for(std::int64_t count, std::int64_t grain,
                  const std::function<void(std::int64_t, std::int64_t)>& body) {
  constexpr int pieces_per_thread = 8;
  if (count <= grain || !has_team()) {
    if (count > 0) body(0, count);
    return;
  }
  const std::int64_t piece =
      std::max(grain, divide_up(count, std::int64_t{omp_get_max_threads()} * pieces_per_thread));
  std::exception_ptr failure;
  std::atomic<bool> has_failed = false;
  std::atomic<std::int64_t> next = 0;
  const auto take_pieces = [&] {
    try {
      for (std::int64_t begin = 0; !has_failed && (begin = next.fetch_add(piece)) < count;)
        body(begin, std::min(count, begin + piece));
    } catch (...) {
      if (!has_failed.exchange(true)) failure = std::current_exception();
    }
  };
  share_with_team(std::cref(take_pieces));
  if (failure) std::rethrow_exception(failure);
}

}  // namespace ingot
