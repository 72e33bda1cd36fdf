// Dynamic batching by leader and followers. One worker at a time gathers a batch from the queue, and hands
// that role on before it runs it. So an idle Batcher starts a request at once, and under load each batch is
// what arrived while the others ran. A batch that fails is split in halves, down to the requests that fail
// alone.
#include "ingot/serving/batcher.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <condition_variable>
#include <cstddef>
#include <future>
#include <list>
#include <mutex>
#include <span>
#include <thread>
#include <utility>

#include "base/check.h"
#include "base/interrupt.h"
#include "base/log.h"
#include "ingot/interrupt.h"
#include "runtime/batching/batch_runner.h"
#include "runtime/program_impl.h"
#include "runtime/state.h"

namespace ingot {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;
using runtime::RowProof;

/// Waking a thread takes as long as a small model does on a GPU, so the leader polls for this long before it
/// sleeps. On the host it would take a processor from the kernels.
constexpr auto polling_time = 1ms;
/// How often the queue is searched for requests that have waited too long.
constexpr auto expiry_period = 50ms;
constexpr int most_workers = 64;
constexpr std::chrono::microseconds longest_wait = 24h;

/// Unwinds a batch that nobody waits for. It is no Error, which the tuner would take for a candidate's
/// failure.
struct Abandoned : std::exception {};

struct Item {
  Inputs inputs;
  runtime::Rows rows;
  /// Null if the Program has none.
  std::shared_ptr<State::Impl> state;
  Batcher::Callback done;
  Clock::time_point arrival;
  Clock::time_point deadline;
  Batcher::Ticket ticket = 0;
  std::atomic<bool> is_cancelled = false;
};
using Items = std::vector<std::shared_ptr<Item>>;

std::exception_ptr cancellation() { return std::make_exception_ptr(Error("the request has been cancelled")); }

void reply_with_error(Item& item, std::exception_ptr error) {
  item.done({.error = std::move(error), .queue_time = Clock::now() - item.arrival});
}

const BatcherOptions& checked(const BatcherOptions& options) {
  const auto require = [](const char* name, std::int64_t value, std::int64_t least, std::int64_t most) {
    if (value < least || value > most)
      fail<OptionError>("{} is {}, but must be from {} to {}", name, value, least, most);
  };
  require("max_batch_size", options.max_batch_size, 1, 1 << 20);
  require("max_queue_delay, in microseconds,", options.max_queue_delay.count(), 0, longest_wait.count());
  require("max_queue_size", options.max_queue_size, 1, 1 << 30);
  require("workers", options.workers.value_or(1), 1, most_workers);
  for (const std::int64_t size : options.preferred_batch_sizes)
    require("a preferred batch size", size, 1, options.max_batch_size);
  return options;
}

}  // namespace

struct Batcher::Impl {
 public:
  Impl(const Program& program, const BatcherOptions& options)
      : program_(program), impl_(Program::Impl::of(program)), options_(checked(options)) {
    impl_.require_device();
    for (int i = 0; i < options.workers.value_or(is_remote() ? 2 : 1); ++i) workers_.emplace_back(program);
    try {
      for (Worker& worker : workers_) worker.thread = std::thread([this, &worker] { work(worker); });
      timer_ = std::thread([this] { expire_requests(); });
    } catch (...) {
      close();
      throw;
    }
  }
  Impl(const Impl&) = delete;
  Impl& operator=(const Impl&) = delete;
  ~Impl() { close(); }

  /// A forked child has none of the threads, and may have a lock that one of them held.
  bool is_forked() const { return getpid() != process_; }

  Ticket submit(Inputs inputs, Callback done, const SubmitOptions& options) {
    require_threads();
    runtime::Rows rows(impl_, inputs);
    const Clock::time_point now = Clock::now();
    const std::shared_ptr<Item> item(new Item{
        std::move(inputs), std::move(rows), Program::Impl::state_of(program_, options.state), std::move(done),
        now, options.timeout ? now + std::min(*options.timeout, longest_wait) : Clock::time_point::max()});
    Lock lock(mutex_);
    if (is_closed_) fail<Error>("the batcher is closed");
    if (std::ssize(waiting_) >= options_.max_queue_size)
      fail<OverloadedError>("{} requests are waiting, which is the limit", waiting_.size());
    item->ticket = ++tickets_;
    waiting_.push_back(item);
    ++changes_;
    if (options.timeout && !std::exchange(has_deadlines_, true)) for_timer_.notify_one();
    std::condition_variable& taker = has_leader_ ? for_leader_ : for_followers_;
    lock.unlock();
    taker.notify_one();
    return item->ticket;
  }

  void cancel(Ticket ticket) {
    if (is_forked()) return;
    Lock lock(mutex_);
    const auto has_ticket = [ticket](const auto& item) { return item->ticket == ticket; };
    if (const auto found = std::ranges::find_if(taken_, has_ticket); found != taken_.end())
      (*found)->is_cancelled = true;
    const auto found = std::ranges::find_if(waiting_, has_ticket);
    if (found == waiting_.end()) return;
    const std::shared_ptr<Item> item = std::move(*found);
    waiting_.erase(found);
    lock.unlock();
    reply_with_error(*item, cancellation());
  }

  bool warmup(const Inputs& sample, const std::optional<State>& state) {
    require_threads();
    const runtime::Rows rows(impl_, sample);
    const std::shared_ptr<State::Impl> own = Program::Impl::state_of(program_, state);
    impl_.run(sample, {}, own ? own->clone() : nullptr, nullptr);
    const std::shared_ptr<const RowProof> proof = proof_for(rows);
    if (!proof) return false;
    // The largest come first, so that memory has its final size before the others are captured. The host has
    // the same plan at every size but 1.
    const std::int64_t most =
        std::min(options_.max_batch_size, is_remote() ? INT64_MAX : rows.batch.rows + 1);
    for (std::int64_t count = most; count >= rows.batch.rows; --count) {
      if (!covers(*proof, rows, count) || padded(*proof, rows, count) != count) continue;
      try {
        for (Worker& worker : workers_) {
          const std::lock_guard lock(worker.running);
          worker.runner.warm({{&rows}, proof.get(), count});
        }
      } catch (const OutOfMemoryError& error) {
        log_at(LogLevel::warning, "a batch of {} rows would be split: {}", count, error.what());
      }
    }
    return true;
  }

  BatcherStats stats() {
    require_threads();
    const Lock lock(mutex_);
    return {batches_, std::ssize(waiting_)};
  }

  void close() {
    if (is_forked()) return;
    const std::lock_guard closing(closing_);
    Lock lock(mutex_);
    is_closed_ = true;
    ++changes_;
    for (const auto& item : taken_) item->is_cancelled = true;
    const auto dropped = std::exchange(waiting_, {});
    lock.unlock();
    for_leader_.notify_one();
    for_followers_.notify_all();
    for_timer_.notify_one();
    for (const auto& item : dropped) reply_with_error(*item, cancellation());
    for (Worker& worker : workers_) {
      if (worker.thread.joinable()) worker.thread.join();
    }
    if (timer_.joinable()) timer_.join();
  }

 private:
  using Lock = std::unique_lock<std::mutex>;
  using Members = std::span<const std::shared_ptr<Item>>;

  struct Worker {
    explicit Worker(const Program& program) : runner(program) {}

    /// Held while the runner is used, which a warm-up does from another thread.
    std::mutex running;
    runtime::BatchRunner runner;
    std::thread thread;
  };

  /// What a leader has taken from the queue.
  struct Gathered {
    Items members;
    /// Null for a request that runs alone.
    std::shared_ptr<const RowProof> proof;
    /// Of the plans, before the proof was found.
    std::int64_t generation = 0;
  };

  bool is_remote() const { return impl_.engine.gpu != nullptr; }

  void require_threads() const {
    if (is_forked()) fail<Error>("a batcher does not work in a forked child: make a new one there");
  }

  static bool covers(const RowProof& proof, const runtime::Rows& like, std::int64_t rows) {
    return proof.covers(like.batch.resized(like.signature, rows).sizes);
  }

  /// Null unless such a request may be joined.
  std::shared_ptr<const RowProof> proof_for(const runtime::Rows& rows) {
    if (rows.batch.rows == 0 || rows.batch.rows > options_.max_batch_size) return nullptr;
    // A single row may be lowered as a broadcast, which says nothing of larger batches.
    const auto proof = impl_.proofs.find(
        rows.batch.resized(rows.signature, std::max<std::int64_t>(rows.batch.rows, 2)), rows.batch.symbols);
    return proof && proof->row_axes && proof->gives_tensors && proof->covers(rows.signature.sizes) ? proof
                                                                                                   : nullptr;
  }

  /// A GPU has a graph for each size: those of `batch_buckets`, or else four to each doubling.
  std::int64_t padded(const RowProof& proof, const runtime::Rows& like, std::int64_t rows) const {
    if (!is_remote()) return rows;
    const auto step = static_cast<std::int64_t>(std::bit_floor<std::uint64_t>(rows) / 4);
    std::int64_t size =
        impl_.buckets.size_for(rows).value_or(round_up(rows, std::max<std::int64_t>(step, 1)));
    size = std::min(size, options_.max_batch_size);
    return covers(proof, like, size) ? size : rows;
  }

  /// On a thread of its own, since every worker may be in a long batch.
  void expire_requests() {
    Lock lock(mutex_);
    while (!is_closed_) {
      for_timer_.wait(lock, [&] { return has_deadlines_ || is_closed_; });
      for_timer_.wait_for(lock, expiry_period, [&] { return is_closed_; });
      Items expired;
      waiting_.remove_if([&, now = Clock::now()](const auto& item) {
        if (item->deadline < now) expired.push_back(item);
        return item->deadline < now;
      });
      has_deadlines_ = !waiting_.empty();
      lock.unlock();
      for (const auto& item : std::exchange(expired, {})) {
        const std::chrono::duration<double> limit = item->deadline - item->arrival;
        reply_with_error(*item, std::make_exception_ptr(OverloadedError(
                                    text("the request has waited for its limit of {} s", limit.count()))));
      }
      lock.lock();
    }
  }

  void work(Worker& worker) {
    while (true) {
      Gathered gathered;
      if (!lead(gathered)) return;
      {
        const std::lock_guard running(worker.running);
        run(worker, gathered.members, gathered, Clock::now());
      }
      const Lock lock(mutex_);
      std::erase_if(taken_, [&](const auto& item) { return std::ranges::count(gathered.members, item) > 0; });
      if (!impl_.own_state) continue;
      ++changes_;
      for_leader_.notify_one();
    }
  }

  /// Waits for the role of leader, gathers, and gives the role up. Returns false once the Batcher is closed.
  /// A follower is woken only for a request, so lone requests stay on one worker, whose caches are warm.
  bool lead(Gathered& gathered) {
    Lock lock(mutex_);
    for_followers_.wait(lock, [&] { return !has_leader_ || is_closed_; });
    if (is_closed_) return false;
    has_leader_ = true;
    gather(lock, gathered);
    has_leader_ = false;
    if (!waiting_.empty()) for_followers_.notify_one();
    return !gathered.members.empty();
  }

  /// Until the queue changes, or the deadline.
  void wait(Lock& lock, Clock::time_point deadline) {
    const std::uint64_t seen = changes_;
    if (is_remote()) {
      lock.unlock();
      const Clock::time_point end = std::min(deadline, Clock::now() + polling_time);
      while (changes_ == seen && Clock::now() < end) std::this_thread::yield();
      lock.lock();
    }
    for_leader_.wait_until(lock, deadline, [&] { return changes_ != seen; });
  }

  /// Takes the oldest request whose State is free, if there is one.
  bool take_first(Gathered& gathered) {
    const auto first = std::ranges::find_if(waiting_, [&](const auto& item) {
      return !item->state || std::ranges::count(taken_, item->state, &Item::state) == 0;
    });
    if (first == waiting_.end()) return false;
    taken_.push_back(gathered.members.emplace_back(*first));
    waiting_.erase(first);
    return true;
  }

  /// Adds the waiting requests that fit. Returns whether the batch should wait for no more.
  bool take_others(Gathered& gathered, std::int64_t& rows) {
    const runtime::Rows& first = gathered.members[0]->rows;
    for (auto next = waiting_.begin(); next != waiting_.end() && rows < options_.max_batch_size;) {
      const runtime::Rows& other = (*next)->rows;
      if (!first.is_like(other) || !gathered.proof->covers(other.signature.sizes)) {
        ++next;
        continue;
      }
      const std::int64_t more = rows + other.batch.rows;
      if (more > options_.max_batch_size || !covers(*gathered.proof, first, more)) return true;
      rows = more;
      taken_.push_back(gathered.members.emplace_back(*next));
      next = waiting_.erase(next);
    }
    const std::vector<std::int64_t>& preferred = options_.preferred_batch_sizes;
    return rows == options_.max_batch_size || std::ranges::count(preferred, rows) > 0 ||
           (!preferred.empty() && rows > std::ranges::max(preferred));
  }

  void gather(Lock& lock, Gathered& gathered) {
    while (!take_first(gathered)) {
      if (is_closed_) return;
      wait(lock, Clock::time_point::max());
    }
    const Item& first = *gathered.members[0];
    // A proof costs a lowering, and on the host it gains a lone request nothing.
    if (!is_remote() && waiting_.empty() && options_.max_queue_delay == 0us) return;
    lock.unlock();
    gathered.generation = impl_.plans.generation();
    try {
      gathered.proof = proof_for(first.rows);
    } catch (const std::exception&) {
      // Alone, the request meets the same error, and reports it.
    }
    lock.lock();
    if (!gathered.proof) return;
    const Clock::time_point end = first.arrival + options_.max_queue_delay;
    for (std::int64_t rows = first.rows.batch.rows;
         !take_others(gathered, rows) && !is_closed_ && Clock::now() < end;)
      wait(lock, end);
  }

  /// Replies to each member.
  void run(Worker& worker, Members members, const Gathered& gathered, Clock::time_point start) {
    const auto is_wanted = [&] { return !std::ranges::all_of(members, &Item::is_cancelled); };
    if (!is_wanted()) {
      for (const auto& item : members) reply_with_error(*item, cancellation());
      return;
    }
    const std::function<void()> check = [&] {
      if (!is_wanted()) throw Abandoned();
    };
    const InterruptScope interrupts(check);
    std::int64_t rows = 0;
    for (const auto& item : members) rows += std::max<std::int64_t>(item->rows.batch.rows, 1);
    const Clock::time_point began = Clock::now();

    std::vector<Outputs> results = run_joined(worker, members, gathered, rows);
    if (results.empty() && members.size() > 1) {
      run(worker, members.first(members.size() / 2), gathered, start);
      run(worker, members.subspan(members.size() / 2), gathered, start);
      return;
    }
    try {
      if (results.empty()) results.push_back(impl_.run(members[0]->inputs, {}, members[0]->state, nullptr));
    } catch (const Abandoned&) {
      return reply_with_error(*members[0], cancellation());
    } catch (const std::exception&) {
      return reply_with_error(*members[0], std::current_exception());
    }

    const Clock::time_point end = Clock::now();
    {
      const Lock lock(mutex_);
      BatcherStats::Batches& batches = batches_[rows];
      ++batches.count;
      batches.time += end - began;
    }
    for (std::size_t i = 0; i < members.size(); ++i)
      members[i]->done({std::move(results[i]), nullptr, start - members[i]->arrival, end - start});
  }

  /// Empty if they must be split, or if the only member must run as `Program::run` has it. That names its own
  /// fault, and can repeat it for float16's range.
  std::vector<Outputs> run_joined(Worker& worker, Members members, const Gathered& gathered,
                                  std::int64_t rows) {
    const runtime::Rows& first = members[0]->rows;
    const auto is_proven = [&] { return gathered.proof && impl_.plans.generation() == gathered.generation; };
    if (!is_proven() || (members.size() == 1 && !is_remote()) || !covers(*gathered.proof, first, rows))
      return {};
    runtime::Batch batch = {.proof = gathered.proof.get(), .rows = padded(*gathered.proof, first, rows)};
    for (const auto& item : members) batch.members.push_back(&item->rows);
    try {
      std::vector<Outputs> results = worker.runner.run(batch);
      if (is_proven()) return results;
    } catch (const std::exception&) {
      // Each request that causes it meets it again, alone.
    }
    return {};
  }

  const Program program_;
  Program::Impl& impl_;
  const BatcherOptions options_;
  const pid_t process_ = getpid();
  std::list<Worker> workers_;
  std::thread timer_;
  std::mutex closing_;

  std::mutex mutex_;
  std::condition_variable for_leader_;
  std::condition_variable for_followers_;
  bool has_leader_ = false;
  std::condition_variable for_timer_;
  /// Whether a waiting request may have one.
  bool has_deadlines_ = false;
  /// Counts what a leader waits for. It changes under the mutex.
  std::atomic<std::uint64_t> changes_ = 0;
  std::list<std::shared_ptr<Item>> waiting_;
  /// From leaving the queue until their batch has ended.
  Items taken_;
  Ticket tickets_ = 0;
  std::map<std::int64_t, BatcherStats::Batches> batches_;
  bool is_closed_ = false;
};

Batcher::Batcher(const Program& program, const BatcherOptions& options)
    : impl_(new Impl(program, options), [](const Impl* impl) {
        if (!impl->is_forked()) delete impl;
      }) {}

Batcher::Ticket Batcher::submit(Inputs inputs, Callback done, const SubmitOptions& options) const {
  return impl_->submit(std::move(inputs), std::move(done), options);
}

Outputs Batcher::run(Inputs inputs, const SubmitOptions& options) const {
  const auto promise = std::make_shared<std::promise<Reply>>();
  std::future<Reply> future = promise->get_future();
  const Ticket ticket =
      submit(std::move(inputs), [promise](Reply reply) { promise->set_value(std::move(reply)); }, options);
  try {
    while (future.wait_for(InterruptScope::period / 4) != std::future_status::ready) poll_interrupt();
  } catch (...) {
    cancel(ticket);
    throw;
  }
  Reply reply = future.get();
  if (reply.error) std::rethrow_exception(reply.error);
  return std::move(reply.outputs);
}

void Batcher::cancel(Ticket ticket) const { impl_->cancel(ticket); }

bool Batcher::warmup(const Inputs& sample, const std::optional<State>& state) const {
  return impl_->warmup(sample, state);
}

BatcherStats Batcher::stats() const { return impl_->stats(); }
void Batcher::close() const { impl_->close(); }

}  // namespace ingot
