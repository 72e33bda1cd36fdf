#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <exception>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "llm/generation/model_runner.h"
#include "llm/generation/scheduler.h"

namespace ingot::llm {

/// The news of one call's sequences, under the engine's mutex.
struct Mailbox {
  explicit Mailbox(std::size_t count) : is_over(count), open(count) {}

  /// Adds to what the sequence of that number has to report, unless it is over.
  void post(std::size_t number, FinishReason reason, std::optional<std::pair<Token, float>> token = {},
            const std::vector<std::pair<Token, float>>& alternatives = {});

  std::map<std::size_t, Completion> unread;
  std::vector<bool> is_over;
  std::size_t open;
  std::exception_ptr error;
};

/// The thread that plans steps, submits them and hands their tokens to the callers. Callers leave it commands
/// and it leaves them news, so neither waits for the other's work, and no caller's code but a signal runs on
/// it.
class Engine {
 public:
  using Sequences = std::span<const std::shared_ptr<Sequence>>;

  Engine(Decoder& decoder, const Capacity& capacity, std::shared_ptr<Device> device);
  ~Engine();

  std::string target() const { return runner_.target(); }

  void add(Sequences sequences);
  void allow(const std::shared_ptr<Sequence>& sequence, std::vector<std::uint32_t> mask);
  void cancel(Sequences sequences);
  /// It takes effect before any sequence that is added later runs.
  void update(AdapterUpdate update);
  std::vector<Completion> read(Mailbox& mailbox, bool waits = true);
  void on_news(std::function<void()> signal);
  std::map<std::string, std::int64_t> stats();

  /// Ends the thread for good, unless it stays in one kernel or compiler past `deadline`.
  void stop(std::chrono::steady_clock::time_point deadline);
  /// Around a fork, which then falls between two steps. The child starts a thread when it needs one.
  void before_fork();
  void after_fork(bool in_child);

 private:
  using Lock = std::unique_lock<std::mutex>;
  struct Command {
    enum class Kind : std::uint8_t { add, allow, cancel, update };
    Kind kind;
    std::shared_ptr<Sequence> sequence;
    std::vector<std::uint32_t> mask;
    std::unique_ptr<AdapterUpdate> update;
  };
  struct News {
    std::shared_ptr<Sequence> sequence;
    FinishReason reason = FinishReason::none;
    Token token = 0;
    float logprob = 0;
    std::exception_ptr error;
    std::vector<std::pair<Token, float>> alternatives;
  };

  void require_thread();
  void wait_for(Lock& lock, const std::function<bool()>& is_ready);

  void work();
  bool exchange(bool is_idle);
  bool advance();
  void read_oldest_step();
  void recover(const std::exception_ptr& error);
  void fail_sequence(const std::shared_ptr<Sequence>& sequence, const std::exception_ptr& error);

  /// These are the thread's own.
  ModelRunner runner_;
  Scheduler scheduler_;
  std::deque<Step> in_flight_;
  std::deque<AdapterUpdate> updates_;
  std::vector<News> news_;
  bool is_retrying_ = false;
  std::chrono::steady_clock::time_point last_work_;

  std::mutex mutex_;
  std::condition_variable for_thread_;
  std::condition_variable for_callers_;
  std::thread thread_;
  std::vector<Command> commands_;
  /// How many times the thread has taken the commands, and the last of those that `stats_` takes in.
  std::int64_t taken_ = 0;
  std::int64_t reported_ = 0;
  std::map<std::string, std::int64_t> stats_;
  std::function<void()> signal_ = [] {};
  bool is_stepping_ = false;
  bool is_forking_ = false;
  std::atomic<bool> is_stopping_ = false;
  /// Why no call can be served any more.
  std::exception_ptr broken_by_;
};

}  // namespace ingot::llm
