#pragma once

#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "compiler/alarms.h"
#include "compiler/plan.h"
#include "runtime/host_allocator.h"
#include "runtime/outcome.h"
#include "runtime/undo_log.h"

namespace ingot::runtime {

using OpenTarget = std::function<std::unique_ptr<Target>(const Options&, Counters&)>;

/// A Program's target, and what all its plans and requests share.
struct Engine {
  Engine(Options chosen, const OpenTarget& open);

  /// Whether the target compiles for a device that is absent.
  bool is_offline() const { return features.is_remote && !device; }

  const Options options;
  Counters counters;
  const std::unique_ptr<Target> target;
  const std::shared_ptr<Device> device;
  /// The same, if it has a driver.
  gpu::GpuDevice* const gpu;
  const TargetFeatures features;
  /// For a target without a device.
  const CachingHostAllocator host_memory;
  std::atomic<std::uint64_t> requests = 0;
  /// Whether any plan has had an op::Watch.
  std::atomic<bool> is_watched = false;
  /// Held while lowering and compiling.
  std::mutex compiling;
  /// How often all the plans have been dropped.
  std::atomic<std::int64_t> generation = 0;
  Backlog backlog;
};

/// What a request has done, so that a prepared one can do it again.
struct Recording {
  struct Run {
    std::shared_ptr<Executable> executable;
    std::vector<Tensor> inputs;
    std::vector<Tensor> outputs;
    std::vector<std::int64_t> bindings;
    /// The length of the undo log before it.
    std::size_t logged = 0;
    /// See `Call::prepared`.
    std::int64_t number = 0;
  };
  std::vector<Run> runs;
  /// The host's tensors that steered it, each with the bytes that it held.
  std::vector<std::pair<Tensor, std::string>> reads;
  /// False if it did anything else: a copy, a loop, or a look at the device's memory.
  bool is_whole = true;

  bool reads_are_unchanged() const;
};

/// What a profile has seen of one stage.
struct StageProfile {
  const Executable* executable = nullptr;
  std::vector<StepProfile> steps;
  std::int64_t runs = 0;
};

/// The work of one request, in one stream's order: allocation, movement, stages, and their faults.
class Queue {
 public:
  /// `results_go_to_host` promises that the request ends by waiting.
  Queue(Engine& engine, Stream stream, bool results_go_to_host);
  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;
  ~Queue();

  /// While it lives, stages run as this iteration of a loop, and draw that iteration's own random numbers.
  class Iteration {
   public:
    Iteration(Queue& queue, std::uint64_t number);
    Iteration(const Iteration&) = delete;
    Iteration& operator=(const Iteration&) = delete;
    ~Iteration();

   private:
    Queue& queue_;
    const std::uint64_t outer_run_;
  };

  /// Whether the caller is capturing the stream into a graph, so that nothing runs now and nothing can wait.
  bool is_capturing() const { return identity_.is_capturing(); }
  /// Throws a DeviceError if so. `because` completes "this request cannot be captured, because".
  void refuse_capture(std::string_view because) const;

  /// Says that the request ends by waiting, which spares it the care that the caller's tensors need
  /// otherwise.
  void promise_wait() { will_wait_ = true; }
  /// For each of the caller's inputs and buffers, before any work. The request then follows any that was left
  /// writing the tensor, and the caller may drop it once the request has returned.
  void admit_input(const Tensor& tensor);
  void admit_buffer(const Tensor& tensor);
  /// Orders the request after an earlier one whose results it reads, and makes it fail if that one does.
  void follow(const std::shared_ptr<Outcome>& source);
  /// The same, unless the caller has been told of its failure, and so knows what it is passing.
  void follow_unless_raised(const std::shared_ptr<Outcome>& source);

  /// Ends a request that does not wait, after all the work. Later calls give the same.
  const std::shared_ptr<Outcome>& finish();
  /// For each result of such a request. Whatever reads it then follows the request, and raises its fault.
  void mark_queued(Tensor& result);
  /// Has `mark_queued` use a prepared request's writer.
  void write_as(std::shared_ptr<gpu::Writer> writer) { writer_ = std::move(writer); }

  const gpu::StreamIdentity& identity() const { return identity_; }
  /// The engine's, as the request began.
  std::int64_t generation() const { return generation_; }

  /// Whether the tensor is in the target's memory.
  bool is_own(const Tensor& tensor) const;
  /// Whether a stage can take the tensor as it is: dense, aligned, and in the target's memory.
  bool is_usable(const Tensor& tensor) const;
  /// Whether no other tensor shares its memory, but for those of the recording.
  bool is_sole_owner(const Tensor& tensor) const;
  /// A tensor that is usable.
  Tensor allocate(DType dtype, Extents shape) const;
  /// Allocates the tensors of these numbers side by side, and gives their block. That is `room`, if they fit.
  Tensor allocate_together(std::span<const std::size_t> numbers, std::span<const TensorType> types,
                           Bindings bindings, std::span<Tensor> tensors, const Tensor& room = {}) const;
  /// Allocates each of the request's final results that is not defined yet, side by side if one transfer
  /// can then bring them to the host.
  void allocate_results(std::span<const TensorType> types, Bindings bindings, std::span<Tensor> results);
  /// Replaces each tensor that is not usable with a copy that is.
  void make_usable(std::span<Tensor> tensors);
  /// Copies between any two places. It may only be queued.
  void copy(const Tensor& from, const Tensor& to);
  /// Replaces device tensors with dense host copies, and waits if there were any.
  void bring_to_host(std::span<Tensor> tensors);
  Tensor on_host(Tensor tensor);

  void run(const std::shared_ptr<Executable>& executable, std::span<const Tensor> inputs,
           std::span<const Tensor> outputs, Bindings bindings,
           std::span<const compiler::InPlace> updates = {});
  void run(const Recording::Run& run);
  /// Waits for the stream, and raises any fault that the request has met.
  void wait();

  /// What the request has overwritten so far.
  std::vector<Overwritten>& undo_log() { return undo_log_; }
  /// Memory that the log may take. Other requests use it too, so the log lasts only until the next starts.
  void lend_for_undo_log(Tensor room) { undo_room_ = std::move(room); }
  /// That memory, unless there is none or it is in use.
  Tensor room_for_undo_log() const { return undo_log_.empty() ? undo_room_ : Tensor(); }
  /// Puts back what the entries from `first` on hold, and forgets them.
  void roll_back(std::size_t first = 0);
  /// The same before another attempt, which alone is then recorded.
  void start_again(std::size_t first);

  /// Thrown by `run` and `wait` once an op::Watch is known to have gone off. It comes ahead of any fault,
  /// which may be only its consequence.
  struct Alarm : std::exception {};
  /// After an Alarm: waits, and forgets what the work has met. Returns the alarms.
  std::set<std::string> abandon();
  /// Waits for the work of a request that has thrown, and throws again: the same, or a fault or an Alarm that
  /// an error may be the consequence of.
  [[noreturn]] void end_with(const std::exception_ptr& thrown);
  /// Does `work` and waits for it, while alarms stop nothing. Returns them.
  std::set<std::string> gather_alarms(const std::function<void()>& work);

  void start_recording(Recording& recording) { recording_ = &recording; }
  /// From now on, each stage is timed the first time it runs.
  void start_profile(std::vector<StageProfile>& profile) { profile_ = &profile; }

 private:
  bool coalesces() const { return engine_.device && engine_.options.coalesce_io; }
  std::int64_t padded(std::int64_t bytes) const;
  void upload_together(const std::vector<Tensor*>& tensors);
  void stop_for_alarms() const;
  void admit(const Tensor& tensor);
  void start(const std::shared_ptr<Executable>& executable, Call call);
  void add_to_profile(Executable& executable, const Call& call, std::span<const compiler::InPlace> updates);
  void note_reads(std::span<const Tensor> tensors);
  void spoil_recording();
  std::shared_ptr<Failure> wait_for_failure();

  Engine& engine_;
  const Stream stream_;
  const gpu::StreamIdentity identity_;
  const std::int64_t generation_;
  const bool results_go_to_host_;
  bool will_wait_ = results_go_to_host_;
  /// One for the whole request, so that it draws the same random numbers if it starts again under another
  /// plan.
  std::uint64_t run_;
  int loop_depth_ = 0;
  /// Queued since the last wait.
  Unchecked unchecked_;
  std::vector<Overwritten> undo_log_;
  Tensor undo_room_;
  Alarms alarms_;
  bool gathers_alarms_ = false;
  bool has_pinned_ = false;
  /// The caller's tensors that must be kept alive until the work is done.
  std::vector<Tensor> borrowed_;
  /// The caller's buffers that another request was left writing.
  std::vector<Tensor> overwritten_;
  std::shared_ptr<Outcome> outcome_;
  std::shared_ptr<gpu::Writer> writer_;
  /// The device memory that `allocate_results` cut small results from.
  Tensor result_block_;
  std::vector<StageProfile>* profile_ = nullptr;
  Recording* recording_ = nullptr;
};

}  // namespace ingot::runtime
