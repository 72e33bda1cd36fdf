#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <thread>
#include <vector>

#include "compiler/alarms.h"
#include "compiler/target.h"
#include "runtime/host_allocator.h"
#include "targets/gpu/device/stream_identity.h"

namespace ingot::gpu {
struct Fence;
}  // namespace ingot::gpu

namespace ingot::runtime {

using OpenTarget = std::function<std::unique_ptr<Target>(const Options&, Counters&)>;
using Executables = std::vector<std::shared_ptr<Executable>>;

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

  /// What requests have queued under one handle, and returned without waiting for.
  struct Unchecked {
    /// `no_stream` if the handle has named several.
    gpu::StreamIdentity stream;
    Executables executables;
  };
  std::map<std::thread::id, std::map<Stream, Unchecked>> unchecked;
  std::mutex unchecked_mutex;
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
  void admit(const Tensor& tensor);
  /// For each result of a request that does not wait, after all the work. Whatever reads it then follows.
  void mark_queued(Tensor& result);

  /// Whether the tensor is in the target's memory.
  bool is_own(const Tensor& tensor) const;
  /// Whether a stage can take the tensor as it is: dense, aligned, and in the target's memory.
  bool is_usable(const Tensor& tensor) const;
  /// A tensor that is usable.
  Tensor allocate(DType dtype, Extents shape) const;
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
           std::span<const Tensor> outputs, Bindings bindings);
  /// Waits for the stream, and raises any fault that this request or an earlier one of its thread has met.
  void wait();

  /// Thrown by `run` and `wait` once an op::Watch is known to have gone off. It comes ahead of any fault,
  /// which may be only its consequence.
  struct Alarm : std::exception {};
  /// After an Alarm: waits, and forgets what the work has met. Returns the alarms.
  std::set<std::string> abandon();
  /// Does `work` and waits for it, while alarms stop nothing. Returns them.
  std::set<std::string> gather_alarms(const std::function<void()>& work);

  /// What this thread's earlier requests have queued, and nothing has waited for. If some of it is `retired`,
  /// its plan has left the cache, so that no later run would hear of its alarms.
  enum class Backlog : std::uint8_t { none, some, retired };
  Backlog backlog() const;
  /// Throws an Alarm if the part of that work which has finished raised one. It does not wait.
  void poll_backlog();

  /// From now on, each stage is timed the first time it runs.
  void start_profile(std::vector<StageProfile>& profile) { profile_ = &profile; }

 private:
  bool coalesces() const { return engine_.device && engine_.options.coalesce_io; }
  std::int64_t padded(std::int64_t bytes) const;
  void upload_together(const std::vector<Tensor*>& tensors);
  void stop_for_alarms() const;
  void add_to_profile(Executable& executable, const Call& call);

  Engine& engine_;
  const Stream stream_;
  const gpu::StreamIdentity identity_;
  const bool results_go_to_host_;
  bool will_wait_ = results_go_to_host_;
  /// One for the whole request, so that it draws the same random numbers if it starts again under another
  /// plan.
  std::uint64_t run_;
  int loop_depth_ = 0;
  /// Queued since the last wait.
  Executables unchecked_;
  Alarms alarms_;
  bool gathers_alarms_ = false;
  bool has_pinned_ = false;
  /// The caller's tensors that must be kept alive until the work is done.
  std::vector<Tensor> borrowed_;
  std::shared_ptr<gpu::Fence> end_;
  /// The device memory that `allocate_results` cut small results from.
  Tensor result_block_;
  std::vector<StageProfile>* profile_ = nullptr;
};

}  // namespace ingot::runtime
