#include "llm/generation/engine.h"

#include <pthread.h>

#include <cmath>
#include <cstdlib>
#include <set>

#include "base/check.h"
#include "base/interrupt.h"
#include "base/log.h"

namespace ingot::llm {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

/// For this long, sequences that wait for their masks may keep out others that could run.
constexpr auto patience_for_masks = 100ms;
/// An exit or a fork waits no longer for a step. The thread may be logging to Python, whose lock they hold.
constexpr auto patience_for_step = 10s;

/// Unwinds the thread from a long step. It is no Error, which the tuner would take for a candidate's failure.
struct Stopped : std::exception {};

/// The process's engines, for its forks and its exit. It is never destroyed.
struct Registry {
  std::mutex mutex;
  std::set<Engine*> engines;
};

template <bool InChild>
void resume_engines();

Registry& registry() {
  static Registry* const made = [] {
    const auto pause_engines = [] {
      registry().mutex.lock();
      for (Engine* engine : registry().engines) engine->before_fork();
    };
    pthread_atfork(pause_engines, resume_engines<false>, resume_engines<true>);
    std::atexit(stop_all_llms);
    return new Registry;
  }();
  return *made;
}

template <bool InChild>
void resume_engines() {
  for (Engine* engine : registry().engines) engine->after_fork(InChild);
  registry().mutex.unlock();
}

}  // namespace

void Mailbox::post(std::size_t number, FinishReason reason, std::optional<std::pair<Token, float>> token,
                   const std::vector<std::pair<Token, float>>& alternatives) {
  if (is_over[number]) return;
  Completion& piece = unread[number];
  piece.prompt = number;
  piece.finish_reason = reason;
  if (token) {
    piece.tokens.push_back(token->first);
    piece.logprobs.push_back(token->second);
  }
  if (!alternatives.empty()) piece.top_logprobs.push_back(alternatives);
  if (reason == FinishReason::none) return;
  is_over[number] = true;
  --open;
}

Engine::Engine(Decoder& decoder, const Capacity& capacity, std::shared_ptr<Device> device)
    : runner_(decoder, capacity, std::move(device)), scheduler_(capacity), stats_(scheduler_.stats()) {
  const std::lock_guard lock(registry().mutex);
  registry().engines.insert(this);
}

Engine::~Engine() {
  stop(Clock::time_point::max());
  const std::lock_guard lock(registry().mutex);
  registry().engines.erase(this);
}

// The callers' side.

void Engine::require_thread() {
  if (broken_by_) std::rethrow_exception(broken_by_);
  if (is_stopping_) fail<Error>("the language model has been stopped, as the process is ending");
  if (!thread_.joinable()) thread_ = std::thread(&Engine::work, this);
  for_thread_.notify_one();
}

void Engine::wait_for(Lock& lock, const std::function<bool()>& is_ready) {
  while (!is_ready()) {
    if (broken_by_ || (!thread_.joinable() && !is_stopping_)) require_thread();
    for_callers_.wait_for(lock, InterruptScope::period / 4);
    lock.unlock();
    poll_interrupt();
    lock.lock();
  }
}

void Engine::add(Sequences sequences) {
  const Lock lock(mutex_);
  require_thread();
  for (const auto& sequence : sequences) commands_.push_back({Command::Kind::add, sequence});
}

void Engine::allow(const std::shared_ptr<Sequence>& sequence, std::vector<std::uint32_t> mask) {
  const Lock lock(mutex_);
  require_thread();
  commands_.push_back({Command::Kind::allow, sequence, std::move(mask)});
}

void Engine::cancel(Sequences sequences) {
  const Lock lock(mutex_);
  for (const auto& sequence : sequences) {
    if (sequence->mailbox->is_over[sequence->number]) continue;
    sequence->mailbox->post(sequence->number, FinishReason::cancelled);
    commands_.push_back({Command::Kind::cancel, sequence});
  }
  for_thread_.notify_one();
  for_callers_.notify_all();
}

void Engine::update(AdapterUpdate update) {
  const Lock lock(mutex_);
  require_thread();
  commands_.push_back(
      {.kind = Command::Kind::update, .update = std::make_unique<AdapterUpdate>(std::move(update))});
}

void Engine::on_news(std::function<void()> signal) {
  const Lock lock(mutex_);
  signal_ = signal ? std::move(signal) : [] {};
}

std::vector<Completion> Engine::read(Mailbox& mailbox, bool waits) {
  Lock lock(mutex_);
  if (!waits && broken_by_ && mailbox.open > 0) std::rethrow_exception(broken_by_);
  wait_for(lock, [&] { return !waits || !mailbox.unread.empty() || mailbox.open == 0 || mailbox.error; });
  if (mailbox.error) std::rethrow_exception(mailbox.error);
  auto unread = std::exchange(mailbox.unread, {});
  lock.unlock();
  std::vector<Completion> pieces;
  pieces.reserve(unread.size());
  for (auto& [number, piece] : unread) pieces.push_back(std::move(piece));
  return pieces;
}

std::map<std::string, std::int64_t> Engine::stats() {
  Lock lock(mutex_);
  const std::int64_t wanted = taken_ + (commands_.empty() ? 0 : 1);
  wait_for(lock, [&] { return reported_ >= wanted || is_stopping_; });
  return stats_;
}

void Engine::stop(Clock::time_point deadline) {
  Lock lock(mutex_);
  is_stopping_ = true;
  for_thread_.notify_one();
  if (!for_callers_.wait_until(lock, deadline, [&] { return !is_stepping_; })) return;
  std::thread ended = std::move(thread_);
  lock.unlock();
  if (ended.joinable()) ended.join();
}

void Engine::before_fork() {
  Lock lock(mutex_);
  is_forking_ = true;
  // A child cannot use the GPU anyway.
  if (!runner_.is_remote()) for_callers_.wait_for(lock, patience_for_step, [&] { return !is_stepping_; });
  lock.release();
}

void Engine::after_fork(bool in_child) {
  const Lock lock(mutex_, std::adopt_lock);
  is_forking_ = false;
  if (!in_child) return for_thread_.notify_one();
  // These speak of threads that the child lacks, so not even their destructors may run.
  std::construct_at(&thread_);
  std::construct_at(&for_thread_);
  std::construct_at(&for_callers_);
  if (runner_.is_remote())
    broken_by_ =
        std::make_exception_ptr(DeviceError("a language model on a GPU cannot run in a forked child"));
  else if (is_stepping_)
    broken_by_ =
        std::make_exception_ptr(Error("the process forked in the middle of a language model's step"));
  is_stepping_ = false;
}

// The thread's side.

void Engine::work() {
  const std::function<void()> check = [this] {
    if (is_stopping_) throw Stopped();
  };
  const InterruptScope interrupts(check);
  try {
    for (bool is_idle = false; exchange(is_idle);) {
      try {
        is_idle = !advance();
      } catch (const std::exception&) {
        check();
        is_idle = false;
        recover(std::current_exception());
      }
    }
  } catch (const std::exception&) {
    const Lock lock(mutex_);
    if (!is_stopping_) broken_by_ = std::current_exception();
    is_stepping_ = false;
    for_callers_.notify_all();
    signal_();
  }
}

/// Hands over the news, waits if there is nothing to do, and obeys the commands. False ends the thread.
bool Engine::exchange(bool is_idle) {
  const bool is_blocked = is_idle && scheduler_.is_blocked();
  if (!is_idle) last_work_ = Clock::now();
  const auto deadline = is_blocked ? last_work_ + patience_for_masks : Clock::time_point::max();
  const std::vector<News> news = std::exchange(news_, {});

  Lock lock(mutex_);
  for (const News& item : news) {
    Mailbox& mailbox = *item.sequence->mailbox;
    if (item.error) {
      mailbox.error = item.error;
    } else {
      mailbox.post(item.sequence->number, item.reason, std::pair(item.token, item.logprob),
                   item.alternatives);
    }
  }
  if (!news.empty()) signal_();
  stats_ = scheduler_.stats();
  reported_ = taken_;
  is_stepping_ = false;
  for_callers_.notify_all();
  if (is_idle) for_thread_.wait_until(lock, deadline, [&] { return !commands_.empty() || is_stopping_; });
  for_thread_.wait(lock, [&] { return !is_forking_; });
  if (is_stopping_) return false;
  is_stepping_ = true;
  taken_ += commands_.empty() ? 0 : 1;
  std::vector<Command> commands = std::exchange(commands_, {});
  lock.unlock();

  if (is_blocked && Clock::now() >= deadline) scheduler_.preempt_youngest();
  for (Command& command : commands) {
    switch (command.kind) {
      case Command::Kind::add: scheduler_.add(command.sequence); break;
      case Command::Kind::allow: command.sequence->mask = std::move(command.mask); break;
      case Command::Kind::cancel: scheduler_.finish(*command.sequence); break;
      case Command::Kind::update: updates_.push_back(std::move(*command.update)); break;
    }
  }
  return true;
}

/// Submits a step, and then reads the one before it. False if there was nothing to do.
bool Engine::advance() {
  for (; !updates_.empty(); updates_.pop_front()) {
    if (!in_flight_.empty()) read_oldest_step();
    runner_.update(updates_.front());
    if (updates_.front().program) scheduler_.start_again();
  }
  Step step = scheduler_.plan();
  const bool is_planned = !step.empty();
  const bool has_earlier = !in_flight_.empty();
  if (is_planned) runner_.submit(in_flight_.emplace_back(std::move(step)));
  // The host has finished its step already.
  if (has_earlier || (is_planned && !runner_.is_remote())) read_oldest_step();
  return is_planned || has_earlier;
}

void Engine::read_oldest_step() {
  const ModelRunner::Results results = runner_.read();
  const Step& step = in_flight_.front();
  for (std::size_t row = 0; row < step.size(); ++row) {
    const std::shared_ptr<Sequence>& sequence = step[row].sequence;
    if (!step[row].samples || sequence->is_finished) continue;
    is_retrying_ = false;
    if (std::isnan(results.logprobs[row])) {
      fail_sequence(sequence, std::make_exception_ptr(ModelError(
                                  text("the model's logits are not finite after {} tokens", step[row].end))));
    } else {
      const FinishReason reason = scheduler_.append(*sequence, results.tokens[row]);
      news_.push_back({sequence, reason, results.tokens[row], results.logprobs[row]});
      news_.back().alternatives = runner_.alternatives(row, sequence->sampling->top_logprobs);
    }
  }
  in_flight_.pop_front();
}

/// A queued step that has left float16's range comes out right when it is run again, so an InputError gets
/// one more try. Any other failure ends the sequences of the steps in flight, and the rest are computed
/// again.
void Engine::recover(const std::exception_ptr& error) {
  if (in_flight_.empty()) std::rethrow_exception(error);
  try {
    std::rethrow_exception(error);
  } catch (const std::exception& thrown) {
    is_retrying_ = !is_retrying_ && dynamic_cast<const InputError*>(&thrown) != nullptr;
    log_at(LogLevel::info, "a step has failed{}: {}", is_retrying_ ? ", and is repeated" : "", thrown.what());
  }
  runner_.reset();
  for (const Step& step : std::exchange(in_flight_, {})) {
    for (const Chunk& chunk : step) {
      if (!is_retrying_ && !chunk.sequence->is_finished) fail_sequence(chunk.sequence, error);
    }
  }
  scheduler_.start_again();
}

void Engine::fail_sequence(const std::shared_ptr<Sequence>& sequence, const std::exception_ptr& error) {
  scheduler_.finish(*sequence);
  news_.push_back({.sequence = sequence, .error = error});
}

}  // namespace ingot::llm

void ingot::stop_all_llms() {
  const auto deadline = llm::Clock::now() + llm::patience_for_step;
  const std::lock_guard lock(llm::registry().mutex);
  for (llm::Engine* engine : llm::registry().engines) engine->stop(deadline);
}
