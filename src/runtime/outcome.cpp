// A fault belongs to its request. It is raised by waiting for that request's Event, by reading one of its
// outputs, and by any request that reads one. So that none is lost, a fault that nobody can ask for any more
// is raised by a later call of the same thread.
#include "runtime/outcome.h"

#include <algorithm>

#include "base/check.h"
#include "base/log.h"
#include "opt/range/input_scale.h"

namespace ingot::runtime {
namespace {

/// On one stream. It stays under the slots that a GPU has for faults.
constexpr std::size_t most_in_flight = 255;
/// Each stream with work in flight holds scratch of its own.
constexpr std::size_t most_streams = 32;

std::string describe_late(const std::set<std::string>& alarms) {
  const std::string cause =
      alarms.contains(std::string(opt::small_inputs_alarm))
          ? "its inputs were too small for float16"
          : text("a value at or before node '{}' left float16's range or was NaN", *alarms.begin());
  return text(
      "the results of a request that was queued on a stream may be wrong: {}. Run that request again: it "
      "will "
      "then be computed in wider types where it needs them",
      cause);
}

}  // namespace

const std::shared_ptr<const void>& this_thread() {
  thread_local const std::shared_ptr<const void> token = std::make_shared<int>();
  return token;
}

void Failure::raise(std::string_view context) {
  is_raised = true;
  fail<InputError>("{}{}", context, message);
}

std::shared_ptr<Failure> Unchecked::check(Alarms& alarms) {
  std::shared_ptr<Failure> failure;
  for (const auto& source : sources) {
    if (!failure) failure = source->wait();
  }
  // Every stage is asked, so that none keeps a fault to blame on a later request.
  Alarms consequences;
  Alarms& heard = failure ? consequences : alarms;
  for (const Stage& stage : stages) {
    const std::string fault = stage.report ? stage.report->take(heard) : "";
    if (!failure && !fault.empty()) failure = std::make_shared<Failure>(fault);
  }
  sources.clear();
  stages.clear();
  return failure;
}

Outcome::Outcome(std::shared_ptr<Device> device, const gpu::StreamIdentity& stream,
                 std::shared_ptr<gpu::Event> event, Unchecked work, std::int64_t generation)
    : Fence(stream, std::move(event)),
      generation(generation),
      device_(std::move(device)),
      work_(std::move(work)) {
  // A graph's launches report to the executable that was captured.
  if (stream.is_capturing()) verdict = Verdict::clean;
}

Outcome::Outcome(std::shared_ptr<Failure> failure)
    : Fence(gpu::no_stream, nullptr), failure_(std::move(failure)) {
  is_passed = true;
  verdict = failure_ ? Verdict::failed : Verdict::clean;
}

Outcome::~Outcome() {
  event.reset();
  if (failure_.use_count() == 1 && !failure_->is_raised)
    log_at(LogLevel::warning, "a request failed that nothing waited for: {}", failure_->message);
}

bool Outcome::is_done() { return verdict != Verdict::open || is_passed || !event || event->is_passed(); }

std::shared_ptr<Failure> Outcome::wait() {
  if (verdict != Verdict::open) return failure_;
  if (!is_passed && event) event->wait();
  is_passed = true;
  const std::lock_guard lock(mutex_);
  if (verdict != Verdict::open) return failure_;
  failure_ = work_.check(alarms);
  // An alarm comes ahead of a fault, which may be only its consequence.
  if (alarms.any()) failure_ = std::make_shared<Failure>(describe_late(alarms.names()));
  verdict = failure_ ? Verdict::failed : Verdict::clean;
  return failure_;
}

void Outcome::raise_fault() {
  if (const std::shared_ptr<Failure> failure = wait()) failure->raise();
}

Backlog::~Backlog() {
  try {
    for (const auto& [stream, outcomes] : in_flight_) {
      for (const auto& outcome : outcomes) outcome->wait();
    }
  } catch (const DeviceError& error) {
    log_at(LogLevel::warning, "a program's last requests cannot be waited for: {}", error.what());
  }
}

void Backlog::add(std::shared_ptr<Outcome> outcome) {
  const std::lock_guard lock(mutex_);
  in_flight_[outcome->stream].push_back(std::move(outcome));
  has_in_flight_ = true;
}

void Backlog::take_in_finished() {
  // Checking one may drop a plan, and so wait for the device or log.
  std::vector<std::shared_ptr<Outcome>> finished;
  std::unique_lock lock(mutex_);
  for (auto& [stream, outcomes] : in_flight_) {
    for (; !outcomes.empty() && outcomes.front()->is_done(); outcomes.pop_front()) {
      outcomes.front()->is_passed = true;
      finished.push_back(std::move(outcomes.front()));
    }
  }
  std::erase_if(in_flight_, [](const auto& entry) { return entry.second.empty(); });
  has_in_flight_ = !in_flight_.empty();
  lock.unlock();
  for (const auto& outcome : finished) {
    if (!outcome->wait()) continue;
    const std::lock_guard again(mutex_);
    failed_.push_back(outcome);
    if (outcome->alarms.any()) alarmed_.push_back(outcome);
    has_failed_ = true;
  }
}

void Backlog::collect(const gpu::StreamIdentity& stream) {
  if (!has_in_flight_) return;
  std::shared_ptr<Outcome> oldest;
  {
    const std::lock_guard lock(mutex_);
    const auto own = in_flight_.find(stream);
    if (own != in_flight_.end() && own->second.size() >= most_in_flight) oldest = own->second.front();
    if (own == in_flight_.end() && in_flight_.size() >= most_streams)
      oldest = in_flight_.begin()->second.back();
  }
  if (oldest) oldest->wait();
  take_in_finished();
}

void Backlog::wait_for_unclaimed() {
  if (!has_in_flight_) return;
  std::vector<std::shared_ptr<Outcome>> unclaimed;
  {
    const std::lock_guard lock(mutex_);
    for (const auto& [stream, outcomes] : in_flight_) {
      for (const auto& outcome : outcomes) {
        if (outcome->thread.lock() == this_thread() && outcome->is_unclaimed()) unclaimed.push_back(outcome);
      }
    }
  }
  for (const auto& outcome : unclaimed) outcome->wait();
  take_in_finished();
}

std::vector<std::shared_ptr<Outcome>> Backlog::take_alarmed() {
  if (!has_failed_) return {};
  const std::lock_guard lock(mutex_);
  return std::exchange(alarmed_, {});
}

void Backlog::raise_unclaimed() {
  if (!has_failed_) return;
  // Dropped after the lock, since the failure of a thread that has ended may then be logged.
  std::vector<std::shared_ptr<Outcome>> dropped;
  const std::lock_guard lock(mutex_);
  std::erase_if(failed_, [&](const auto& outcome) {
    const bool goes = outcome->wait()->is_raised || outcome->thread.expired();
    if (goes) dropped.push_back(outcome);
    return goes;
  });
  has_failed_ = !failed_.empty() || !alarmed_.empty();
  std::shared_ptr<Failure> first;
  for (const auto& outcome : failed_) {
    if (outcome->thread.lock() != this_thread() || !outcome->is_unclaimed()) continue;
    // One error stands for them all, so that the caller's next request runs.
    outcome->wait()->is_raised = true;
    if (!first) first = outcome->wait();
  }
  if (first) first->raise("in an earlier request, ");
}

}  // namespace ingot::runtime
