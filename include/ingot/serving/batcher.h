#pragma once

#include <chrono>
#include <cstdint>
#include <exception>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "ingot/error.h"
#include "ingot/program.h"

/// Dynamic batching: running the requests of many callers as one.
namespace ingot {

/// A request is refused, because too many are waiting or it has waited too long. It has not been run.
struct OverloadedError : Error {
  using Error::Error;
};

struct BatcherOptions {
  /// The most rows that are joined. A larger request runs alone.
  std::int64_t max_batch_size = 64;
  /// How long a request may wait for others to join it. With 0, a batch is what arrived while the one before
  /// it ran.
  std::chrono::microseconds max_queue_delay{0};
  /// A batch of one of these sizes, or above them all, waits no longer.
  std::vector<std::int64_t> preferred_batch_sizes;
  /// The most requests that may wait.
  std::int64_t max_queue_size = 1024;
  /// How many batches run at once. By default 2 on a GPU, so that one is copied while the other computes, and
  /// otherwise 1.
  std::optional<int> workers;
};

struct SubmitOptions {
  /// By default, the Program's own.
  std::optional<State> state;
  /// If the request is still waiting after this long, it is refused. That is checked every 50 ms.
  std::optional<std::chrono::microseconds> timeout;
};

struct Reply {
  Outputs outputs;
  /// If set, there are no outputs.
  std::exception_ptr error;
  /// From `submit` to the start of its batch, and from then to the batch's end.
  std::chrono::nanoseconds queue_time{0};
  std::chrono::nanoseconds compute_time{0};
};

struct BatcherStats {
  struct Batches {
    std::int64_t count = 0;
    std::chrono::nanoseconds time{0};
  };
  /// Those that have succeeded, by their rows. A request without a batch axis counts as one row.
  std::map<std::int64_t, Batches> batches;
  std::int64_t waiting = 0;
};

/// Runs requests on threads of its own, and joins those that wait along the batch axis: the first free
/// leading axis of the inputs. It does so only where the compiler proves that rows do not affect each other,
/// and for requests on the host that agree in all their other sizes and inputs. Any other runs alone, and
/// those of one State in their order. A request fails only if it would fail alone.
///
/// Copies share one queue, and are safe from many threads. Dropping the last copy closes it.
class Batcher {
 public:
  struct Impl;
  using Ticket = std::uint64_t;
  /// Called once, on any thread. It must be quick, must not throw, and must not close the Batcher.
  using Callback = std::function<void(Reply)>;

  explicit Batcher(const Program& program, const BatcherOptions& options = {});

  /// Checks the request, queues it and returns. The inputs must keep their values until the reply. If it
  /// throws, an InputError or an OverloadedError, `done` is not called.
  Ticket submit(Inputs inputs, Callback done, const SubmitOptions& options = {}) const;
  /// Submits, and waits for the reply. An InterruptScope can stop the wait.
  Outputs run(Inputs inputs, const SubmitOptions& options = {}) const;
  /// A request that is waiting is never run, and one that is running stops if nobody else is in its batch.
  /// Either then gets an error, unless it finishes first.
  void cancel(Ticket ticket) const;

  /// Compiles and captures what batches of requests like this one need. Changes no State. Returns whether
  /// such requests are joined.
  bool warmup(const Inputs& sample, const std::optional<State>& state = {}) const;
  BatcherStats stats() const;
  /// Cancels every request, refuses later ones, and waits for the threads.
  void close() const;

 private:
  std::shared_ptr<Impl> impl_;
};

}  // namespace ingot
