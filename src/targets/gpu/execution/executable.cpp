#include "targets/gpu/execution/executable.h"

#include <algorithm>
#include <atomic>
#include <list>
#include <mutex>
#include <thread>
#include <utility>

#include "base/check.h"
#include "base/hash.h"
#include "base/lru_cache.h"
#include "compiler/alarms.h"
#include "targets/gpu/execution/bound_stage.h"

namespace ingot::gpu {
namespace {

/// How many sets of sizes each context remembers the arguments and the captured graph of.
constexpr std::size_t most_bound_stages = 256;
/// Past this many, contexts are taken back from streams that nobody has been seen to wait for.
constexpr std::size_t most_contexts = 32;

/// A workspace and what has been bound to it. The work that uses it is ordered by being on one stream.
class Context {
 public:
  explicit Context(const CompiledStage& stage) : stage_(stage), device_(*stage.session->device) {}

  BoundStage& prepare(const Call& call, std::uint64_t run) {
    if (!workspace_.state) make_state(call.stream);
    if (stage_.uses_run_count) {
      device_.driver().copy(&run, workspace_.state.get(), sizeof run, CopyDirection::to_device, call.stream);
    }
    BoundStage* last = bound_.newest();
    return last != nullptr && last->serves(call.bindings) ? *last : bind(call);
  }

  /// Queues a run on a stream that is being captured. The graph may be launched at any time, so the context
  /// then serves only these sizes in this capture, and none of its memory moves.
  void capture(const Call& call, std::uint64_t run) {
    Driver& driver = device_.driver();
    if (!is_captured) {
      const OwnedStream aside(driver);
      Call setup = call;
      setup.stream = aside;
      make_state(aside);
      bind(setup);
      driver.synchronize(aside);
      is_captured = true;
    }
    if (stage_.uses_run_count) {
      // Each launch of the graph draws new random numbers.
      void* count =
          new (captured_runs_.emplace_back(device_.reserve(sizeof run, Memory::pinned)).get()) auto(run);
      const auto advance = [](void* at) {
        auto& value = *static_cast<std::uint64_t*>(at);
        value = hash_combine(hash_combine(2, value), 1);
      };
      driver.call_on_host(call.stream, advance, count);
      driver.copy(count, workspace_.state.get(), sizeof run, CopyDirection::to_device, call.stream);
    }
    bound_.newest()->run_in_callers_capture(call);
  }

  bool has_captured(Bindings bindings) { return is_captured && bound_.newest()->serves(bindings); }

  /// Whether finished work has reported a fault or raised an alarm.
  bool has_fault() const {
    return std::ranges::any_of(fault_words(), [](int word) { return word != 0; });
  }
  void take_alarms(Alarms& alarms) {
    const std::span<int> words = fault_words();
    for (std::size_t number = 1; number < words.size(); ++number) {
      if (std::exchange(words[number], 0) != 0) alarms.raise(stage_.faults[number - 1]);
    }
  }
  /// The number of a fault that finished work has reported, or 0. Forgets it.
  int take_fault() { return fault_ ? std::exchange(*static_cast<int*>(fault_.get()), 0) : 0; }

  /// The last run's.
  Stream stream = 0;
  StreamIdentity identity;
  std::thread::id thread;
  /// Whether a thread is queueing work with it now.
  bool is_taken = false;
  /// Whether all its work is known to have finished, so that it can move to another stream.
  bool is_settled = true;
  /// Whether `capture` has given it its memory.
  std::atomic<bool> is_captured = false;

 private:
  /// See RunState.
  std::span<int> fault_words() const {
    return {static_cast<int*>(fault_.get()), fault_ ? stage_.faults.size() + 1 : 0};
  }

  void make_state(Stream on) {
    // In pinned memory the host reads the fault words without a transfer.
    fault_ = device_.reserve(sizeof(int) * (stage_.faults.size() + 1), Memory::pinned);
    std::ranges::fill(fault_words(), 0);
    const RunState state = {.fault = fault_words().data()};
    Allocation memory = device_.reserve(sizeof state);
    device_.driver().copy(&state, memory.get(), sizeof state, CopyDirection::to_device, on);
    workspace_.state = std::move(memory);
  }

  BoundStage& bind(const Call& call) {
    Extents sizes(call.bindings.begin(), call.bindings.end());
    if (BoundStage* known = bound_.find(sizes)) return *known;
    const bool has_room = memory_plan_ && memory_plan_->has_room_for(*stage_.schedule, call.bindings);
    if (has_room && bound_.newest() != nullptr && bound_.newest()->can_resize_within(*memory_plan_))
      return resize_newest(sizes, call);
    // Put back only once its memory exists, or running out of memory once would fail every later request.
    std::shared_ptr<const MemoryPlan> memory_plan = std::move(memory_plan_);
    if (!has_room) memory_plan = std::make_shared<MemoryPlan>(stage_, call.bindings);
    if (!stage_.session->settings.isolate_buffers) {
      grow(workspace_.scratch, workspace_.scratch_bytes, memory_plan->scratch.bytes);
      if (grow(workspace_.counters, workspace_.counters_bytes, memory_plan->counters_bytes)) {
        device_.driver().fill(workspace_.counters.get(), 0, workspace_.counters_bytes, call.stream);
      }
    }
    memory_plan_ = std::move(memory_plan);
    return bound_.emplace(std::move(sizes), stage_, memory_plan_, workspace_, call);
  }

  BoundStage& resize_newest(const Extents& sizes, const Call& call) {
    bound_.rekey_newest(sizes);
    try {
      bound_.newest()->resize(call);
    } catch (...) {
      bound_.erase(sizes);
      throw;
    }
    return *bound_.newest();
  }

  /// Returns whether the memory is new. All that was bound to the old goes with it, so there is room to spare
  /// for sizes that keep growing.
  bool grow(Allocation& memory, std::int64_t& bytes, std::int64_t needed) {
    if (needed <= bytes) return false;
    const std::int64_t wanted = std::max(needed, bytes + bytes / 4);
    bound_.clear();
    memory.reset();
    bytes = 0;
    memory = device_.reserve(wanted);
    bytes = wanted;
    return true;
  }

  const CompiledStage& stage_;
  GpuDevice& device_;
  Allocation fault_;
  Workspace workspace_;
  /// The pinned word that each captured run takes its number from.
  std::vector<Allocation> captured_runs_;
  /// The latest that was packed. It soon is that of the largest sizes.
  std::shared_ptr<const MemoryPlan> memory_plan_;
  LruCache<Extents, BoundStage> bound_{most_bound_stages};
};

class GpuExecutable final : public Executable {
 public:
  explicit GpuExecutable(CompiledStage stage) : stage_(std::move(stage)) {
    // Counts the scratch that the samples need, which is all there is to report without a device.
    MemoryPlan(stage_, stage_.schedule->symbols->samples());
  }

  ~GpuExecutable() override {
    const auto is_settled = [](const Context& context) { return context.is_settled; };
    if (!std::all_of(contexts_.begin(), contexts_.end(), is_settled)) stage_.driver().drain();
  }

  void run(const Call& call) override {
    if (stage_.launches.empty()) return;
    const Call own = with_own_symbols(call);
    const StreamIdentity identity = identify(call.stream);
    if (identity.is_capturing()) return capture(own, identity);
    const Lease context = take_context(call.stream, identity);
    const OnDevice scope(stage_.driver());
    if (context->has_fault()) {  // A caller who never waits must still hear of it.
      stage_.driver().synchronize(call.stream);
      Alarms unheard;
      context->take_alarms(call.alarms != nullptr ? *call.alarms : unheard);
      if (const int fault = context->take_fault()) throw InputError(stage_.faults.at(fault - 1));
    }
    context->prepare(own, call.run.value_or(runs_++)).run(own);
  }

  std::vector<StepProfile> profile(const Call& call) override {
    if (stage_.launches.empty()) return {};
    const Call own = with_own_symbols(call);
    Lease context = take_context(call.stream, identify(call.stream));
    const OnDevice scope(stage_.driver());
    std::vector<StepProfile> profiles = context->prepare(own, call.run.value_or(runs_++)).profile(own);
    context.reset();
    raise_faults(call.stream);
    return profiles;
  }

  void take_alarms(Stream stream, Alarms& alarms) override {
    if (stage_.faults.empty()) return;
    const std::lock_guard lock(mutex_);
    for (Context& context : contexts_) {
      if (is_callers(context) && context.stream == stream) context.take_alarms(alarms);
    }
  }

  void raise_faults(Stream stream) override {
    const std::lock_guard lock(mutex_);
    for (Context& context : contexts_) {
      // By its handle, which may no longer be valid.
      if (!is_callers(context) || context.stream != stream || context.is_settled) continue;
      context.is_settled = true;
      if (const int fault = context.take_fault()) throw InputError(stage_.faults.at(fault - 1));
    }
  }

  std::unique_ptr<Executable> with_weights(const Graph& graph) const override {
    std::optional<CompiledStage> stage = stage_.with_weights(weights_of(graph));
    return stage ? std::make_unique<GpuExecutable>(*std::move(stage)) : nullptr;
  }

 private:
  struct GiveBack {
    std::mutex* mutex;
    void operator()(Context* context) const {
      const std::lock_guard lock(*mutex);
      context->is_taken = false;
    }
  };
  using Lease = std::unique_ptr<Context, GiveBack>;

  /// Later stages' symbols must not make sizes look new.
  Call with_own_symbols(Call call) const {
    call.bindings = call.bindings.first(std::min<std::size_t>(call.bindings.size(), stage_.symbol_count));
    return call;
  }

  static bool is_callers(const Context& context) {
    return !context.is_taken && context.thread == std::this_thread::get_id();
  }

  StreamIdentity identify(Stream stream) const {
    if (!stage_.session->device) {
      fail<DeviceError>("this program was compiled for {} without a device, so it cannot run",
                        stage_.session->chip().architecture);
    }
    return stage_.driver().identify(stream);
  }

  void capture(const Call& call, const StreamIdentity& identity) {
    const OnDevice scope(stage_.driver());
    const std::shared_ptr<Context> context = context_for_capture(call, identity);
    stage_.driver().beside_capture([&] { context->capture(call, call.run.value_or(runs_++)); });
  }

  std::shared_ptr<Context> context_for_capture(const Call& call, const StreamIdentity& identity) {
    const std::lock_guard lock(mutex_);
    std::erase_if(captured_, [](const auto& entry) { return entry.second.expired(); });
    for (const auto& [its_stream, weak] : captured_) {
      if (its_stream != identity) continue;
      if (auto context = weak.lock(); context && context->has_captured(call.bindings)) return context;
    }
    auto context = std::make_shared<Context>(stage_);
    stage_.session->device->blocks().keep_for_graph(call.stream, identity, context);
    captured_.emplace_back(identity, context);
    return context;
  }

  /// A graph's launch cannot raise, so the next request does.
  void raise_captured_faults() {
    for (const auto& [identity, weak] : captured_) {
      const std::shared_ptr<Context> context = weak.lock();
      if (!context || !context->is_captured || !context->has_fault()) continue;
      Alarms alarms;
      context->take_alarms(alarms);
      const int fault = context->take_fault();
      fail<InputError>("in a launch of a captured graph, {}",
                       alarms.any() ? "a value left float16's range or was NaN. Run those inputs outside the "
                                      "graph, and capture it again"
                                    : stage_.faults.at(fault - 1));
    }
  }

  Lease take_context(Stream stream, const StreamIdentity& identity) {
    const std::lock_guard lock(mutex_);
    if (!stage_.faults.empty()) raise_captured_faults();
    Context& context = find_context(stream, identity);
    context.stream = stream;
    context.identity = identity;
    context.thread = std::this_thread::get_id();
    context.is_taken = true;
    context.is_settled = false;
    return {&context, GiveBack{&mutex_}};
  }

  Context& find_context(Stream stream, const StreamIdentity& identity) {
    for (Context& context : contexts_) {
      if (is_callers(context) && context.identity == identity && context.stream == stream) return context;
    }
    // Threads may share a stream's context unless one could be blamed for the other's fault.
    for (Context& context : contexts_) {
      if (!context.is_taken &&
          (context.is_settled || (context.identity == identity && stage_.faults.empty())))
        return context;
    }
    if (contexts_.size() >= most_contexts && stage_.driver().drain()) {
      for (Context& context : contexts_) context.is_settled |= !context.is_taken && !context.has_fault();
      for (Context& context : contexts_) {
        if (context.is_settled) return context;
      }
    }
    return contexts_.emplace_back(stage_);
  }

  CompiledStage stage_;
  std::atomic<std::uint64_t> runs_ = 0;
  std::mutex mutex_;
  std::list<Context> contexts_;
  /// Each belongs to the graph that it was captured into.
  std::vector<std::pair<StreamIdentity, std::weak_ptr<Context>>> captured_;
};

}  // namespace

std::unique_ptr<Executable> make_executable(std::shared_ptr<Session> session,
                                            std::unique_ptr<Schedule> schedule, std::vector<StepPlan> plans,
                                            std::span<const Weight> graph_weights) {
  return std::make_unique<GpuExecutable>(
      CompiledStage(std::move(session), std::move(schedule), std::move(plans), graph_weights));
}

}  // namespace ingot::gpu
