#pragma once

#include "schedule/packing.h"
#include "targets/gpu/execution/compiled_stage.h"

namespace ingot::gpu {

/// The memory that one run at a time works in.
struct Workspace {
  Allocation scratch;
  std::int64_t scratch_bytes = 0;
  /// All zero between runs.
  Allocation counters;
  std::int64_t counters_bytes = 0;
  /// A RunState.
  Allocation state;
};

/// Where a stage's scratch and counters lie in a Workspace, at one request's sizes.
struct MemoryPlan {
  MemoryPlan(const CompiledStage& stage, Bindings bindings);

  /// Whether every buffer still fits its place at other sizes, which is quicker to find out than to pack
  /// again.
  bool has_room_for(const Schedule& schedule, Bindings bindings) const;

  /// The sizes that it was packed for.
  std::vector<std::int64_t> bindings;
  Packing scratch;
  /// In the order of `CompiledStage::counters`.
  std::vector<std::int64_t> counters_offsets;
  std::int64_t counters_bytes = 0;
  /// The number and the room of each of those buffers whose size is symbolic.
  std::vector<std::pair<int, std::int64_t>> rooms;
};

/// A stage with every argument worked out for one set of sizes in one workspace, and perhaps captured. The
/// callers' buffers may be elsewhere on each run. For one thread at a time.
class BoundStage {
 public:
  BoundStage(const CompiledStage& stage, std::shared_ptr<const MemoryPlan> memory_plan,
             const Workspace& workspace, const Call& call);
  BoundStage(const BoundStage&) = delete;
  BoundStage& operator=(const BoundStage&) = delete;

  bool serves(const Call& call) const {
    return call.prepared == prepared_ && std::equal(call.bindings.begin(), call.bindings.end(),
                                                    placement_.bindings.begin(), placement_.bindings.end());
  }

  /// Whether `resize` can take it to sizes that fit this memory plan.
  bool can_resize_within(const MemoryPlan& memory_plan) const;
  /// Keeps the captured graph, and patches what the call's sizes change. If it throws, the stage is of no
  /// more use.
  void resize(const Call& call);

  void run(const Call& call);
  /// For a stream that the caller is capturing: launches the kernels one by one, and makes no graph itself.
  void run_in_callers_capture(const Call& call);
  std::vector<StepProfile> profile(const Call& call);

 private:
  void place_buffers(const Workspace& workspace, const Call& call);

  /// Works out the arguments of the launches before `end`, where they are not yet.
  void bind_launches(std::size_t end);
  void follow_ports(const Call& call);
  void note_change(int launch);
  void capture();
  void try_capture(const Call& call);
  void update_graph();
  void drop_graph(const std::string& cause);
  void run_eagerly(Stream stream);
  void replay(Stream stream);
  void poison_scratch(Stream stream);

  const CompiledStage& stage_;
  std::shared_ptr<const MemoryPlan> memory_plan_;
  /// See `Call::prepared`.
  const std::int64_t prepared_;
  Placement placement_;
  /// When buffers are isolated.
  std::vector<Allocation> isolated_scratch_;
  std::vector<Allocation> isolated_counters_;
  std::vector<BoundLaunch> launches_;
  /// The launches whose arguments have changed since the captured graph last saw them.
  std::vector<int> changed_;
  std::unique_ptr<GraphCapture> graph_;
  /// How many more eager runs come before the captured graph is made. Negative once none is to be made.
  int runs_until_capture_;
  int resizes_ = 0;
};

}  // namespace ingot::gpu
