// libgomp stops spinning between regions once a process has more OpenMP threads than processors, even if the
// others are asleep. Any second thread that has ever opened a region brings that about, and each short loop
// then costs two trips through the kernel. So a run of loops takes one region, and is handed out within it.
#include "base/team.h"

#include <omp.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>
#include <utility>

namespace ingot {
namespace {

/// Returns whether `is_ready` came true within a time that outlasts most steps that take one thread.
template <class Test>
bool spin_until(Test is_ready) {
  constexpr int looks_per_yield = 256;
  constexpr std::chrono::microseconds longest(300);
  if (is_ready()) return true;
  const auto end = std::chrono::steady_clock::now() + longest;
  while (std::chrono::steady_clock::now() < end) {
    for (int look = 0; look < looks_per_yield; ++look) {
      if (is_ready()) return true;
#ifdef __x86_64__
      __builtin_ia32_pause();
#endif
    }
    std::this_thread::yield();
  }
  return false;
}

class Team {
 public:
  void share(const std::function<void()>& work) {
    work_ = &work;
    ++round_;
    wake();
    work();
    // A helper counts itself before it looks for work, so none can start on this once the count is zero.
    work_ = nullptr;
    wait_until([&] { return helpers_at_work_ == 0; });
  }

  void help() {
    for (std::uint64_t seen = 0; !is_dismissed_;) {
      wait_until([&] { return round_ != seen || is_dismissed_; });
      seen = round_;
      ++helpers_at_work_;
      if (const std::function<void()>* work = work_) (*work)();
      if (--helpers_at_work_ == 0 && work_ == nullptr) wake();
    }
  }

  void dismiss() {
    is_dismissed_ = true;
    wake();
  }

 private:
  template <class Test>
  void wait_until(Test is_ready) {
    if (spin_until(is_ready)) return;
    std::unique_lock lock(mutex_);
    ++sleepers_;
    changed_.wait(lock, is_ready);
    --sleepers_;
  }

  void wake() {
    if (sleepers_ == 0) return;
    const std::lock_guard lock(mutex_);
    changed_.notify_all();
  }

  // Idle helpers read the first cache line all the time, so the count that busy ones write has its own.
  alignas(64) std::atomic<std::uint64_t> round_ = 0;
  std::atomic<const std::function<void()>*> work_ = nullptr;
  std::atomic<bool> is_dismissed_ = false;
  std::atomic<int> sleepers_ = 0;
  alignas(64) std::atomic<int> helpers_at_work_ = 0;
  std::mutex mutex_;
  std::condition_variable changed_;
};

/// The team that this thread leads, unless it is in shared work.
thread_local Team* led_team = nullptr;
thread_local std::uint64_t regions_opened = 0;

}  // namespace

void run_with_team(std::size_t count, const std::function<void(std::size_t)>& step) {
  std::size_t next = 0;
  for (const std::uint64_t before = regions_opened;
       next < count && (regions_opened == before || next + 1 == count);)
    step(next++);
  if (next == count) return;
  Team team;
  std::exception_ptr failure;
#pragma omp parallel
  if (omp_get_thread_num() > 0) {
    team.help();
  } else {
    led_team = &team;
    try {
      while (next < count) step(next++);
    } catch (...) {
      failure = std::current_exception();
    }
    led_team = nullptr;
    team.dismiss();
  }
  if (failure) std::rethrow_exception(failure);
}

void share_with_team(const std::function<void()>& work) {
  if (Team* team = std::exchange(led_team, nullptr)) {
    team->share(work);
    led_team = team;
    return;
  }
  ++regions_opened;
#pragma omp parallel
  work();
}

bool has_team() { return led_team != nullptr || (omp_in_parallel() == 0 && omp_get_max_threads() > 1); }

}  // namespace ingot
