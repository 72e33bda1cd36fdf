#pragma once

#include <deque>
#include <map>
#include <mutex>

#include "compiler/alarms.h"
#include "compiler/target.h"
#include "targets/gpu/device/stream_order.h"

namespace ingot::runtime {

/// What went wrong in a request. The later requests that read its results share it.
struct Failure {
  explicit Failure(std::string message) : message(std::move(message)) {}

  [[noreturn]] void raise(std::string_view context = "");

  const std::string message;
  /// Whether anyone has been told.
  std::atomic<bool> is_raised = false;
};

/// Lasts as long as the calling thread.
const std::shared_ptr<const void>& this_thread();

class Outcome;

/// The work of a request that nothing has looked at the end of.
struct Unchecked {
  struct Stage {
    std::shared_ptr<Executable> executable;
    std::unique_ptr<RunReport> report;
  };
  std::vector<Stage> stages;
  /// The earlier requests whose results it reads.
  std::vector<std::shared_ptr<Outcome>> sources;

  /// For work that has finished: gives any failure, a source's first, and forgets the work.
  std::shared_ptr<Failure> check(Alarms& alarms);
};

/// How a request ends that has returned with its work queued. Safe from many threads.
class Outcome final : public gpu::Fence {
 public:
  /// Without an event, the work has finished. `generation` is that of the request's plan.
  Outcome(std::shared_ptr<Device> device, const gpu::StreamIdentity& stream,
          std::shared_ptr<gpu::Event> event, Unchecked work, std::int64_t generation);
  /// For a request that has finished, with this failure or none.
  explicit Outcome(std::shared_ptr<Failure> failure);
  ~Outcome() override;

  bool is_done();
  /// Null if there was no failure.
  std::shared_ptr<Failure> wait();
  void raise_fault() override;

  /// Whether its caller has no way left to hear of a failure: neither an Event, nor outputs that only Ingot
  /// reads.
  bool is_unclaimed() const { return event_claims == 0 && (is_exposed || outputs.expired()); }

  /// Stands for the thread that made it, whose id may go to another once it has ended.
  const std::weak_ptr<const void> thread = this_thread();
  const std::int64_t generation = 0;
  std::atomic<int> event_claims = 0;
  /// Set before it enters a Backlog.
  std::weak_ptr<gpu::Writer> outputs;
  /// What a failure for float16's range was made from, once `wait` has returned.
  Alarms alarms;

 private:
  /// Owns the event.
  std::shared_ptr<Device> device_;
  std::mutex mutex_;
  Unchecked work_;
  std::shared_ptr<Failure> failure_;
};

/// One Program's requests that are in flight, and the failures that nobody has been told of. Safe from many
/// threads.
class Backlog {
 public:
  Backlog() = default;
  Backlog(const Backlog&) = delete;
  Backlog& operator=(const Backlog&) = delete;
  /// Waits for them all.
  ~Backlog();

  void add(std::shared_ptr<Outcome> outcome);
  /// Before a request on `stream`: takes in those that have finished, which frees their working memory for
  /// it. A caller who has run too far ahead of the device waits here.
  void collect(const gpu::StreamIdentity& stream);
  /// Waits for this thread's unclaimed requests.
  void wait_for_unclaimed();
  /// Of the failures that have been taken in, each once.
  std::vector<std::shared_ptr<Outcome>> take_alarmed();
  /// Throws the failure of one of this thread's unclaimed requests, if any has been taken in.
  void raise_unclaimed();

 private:
  void take_in_finished();

  std::mutex mutex_;
  std::map<gpu::StreamIdentity, std::deque<std::shared_ptr<Outcome>>> in_flight_;
  std::vector<std::shared_ptr<Outcome>> failed_;
  std::vector<std::shared_ptr<Outcome>> alarmed_;
  std::atomic<bool> has_in_flight_ = false;
  std::atomic<bool> has_failed_ = false;
};

}  // namespace ingot::runtime
