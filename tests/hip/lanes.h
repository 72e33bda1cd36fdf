#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <vector>

struct ihipStream_t;

namespace ingot::testing {

using Work = std::function<void()>;

/// What has been captured from a stream, and the user objects that go with it.
struct Captured {
  std::vector<Work> work;
  std::vector<std::shared_ptr<void>> objects;
};

/// One stream's work. It is done at once, unless the lane is stalled: then only when something waits for it,
/// which is as late as a real stream could do it.
struct Lane {
  void submit(Work work) {
    if (capture != nullptr) return capture->work.push_back(std::move(work));
    ++submitted;
    pending.push_back(std::move(work));
    if (!is_stalled) finish();
  }

  /// Whether the first `count` pieces of work have been done.
  bool has_done(std::size_t count) const { return submitted - pending.size() >= count; }

  void finish(std::size_t count) {
    while (!has_done(count)) {
      const Work work = std::move(pending.front());
      pending.pop_front();
      work();
    }
  }
  void finish() { finish(submitted); }

  bool is_stalled = false;
  Captured* capture = nullptr;
  std::size_t submitted = 0;
  std::deque<Work> pending;
};

/// Queues a library's work.
void submit(ihipStream_t* stream, Work work);

}  // namespace ingot::testing
