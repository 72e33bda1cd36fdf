#include "targets/gpu/execution/executable.h"

#include <algorithm>
#include <atomic>
#include <bitset>
#include <list>
#include <mutex>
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
/// How many requests may be in flight in one context, if they can fault. See RunState.
constexpr int slot_count = 256;

/// A workspace and what has been bound to it. The work that uses it is ordered by being on one stream.
class Context {
 public:
  explicit Context(const CompiledStage& stage) : stage_(stage), device_(*stage.session->device) {}

  /// The work that is queued next reports to `slot`.
  BoundStage& prepare(const Call& call, std::uint64_t run, int slot) {
    if (!workspace_.state) make_state(call.stream, stage_.faults.empty() ? 1 : slot_count);
    auto* state = static_cast<RunState*>(workspace_.state.get());
    if (stage_.uses_run_count)
      device_.driver().copy(&run, state, sizeof run, CopyDirection::to_device, call.stream);
    if (slot != slot_) {
      device_.driver().fill(&state->slot, slot, 1, call.stream);
      slot_ = slot;
    }
    BoundStage* last = bound_.newest();
    return last != nullptr && last->serves(call) ? *last : bind(call);
  }

  /// Queues a run on a stream that is being captured. The graph may be launched at any time, so the context
  /// then serves only these sizes in this capture, and none of its memory moves.
  void capture(const Call& call, std::uint64_t run) {
    Driver& driver = device_.driver();
    if (!is_captured) {
      const OwnedStream aside(driver);
      Call setup = call;
      setup.stream = aside;
      setup.prepared = 0;
      make_state(aside, 1);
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

  bool has_captured(const Call& call) { return is_captured && bound_.newest()->serves(call); }

  /// As `RunReport::take`.
  std::string take_report(int slot, Alarms& alarms) {
    if (!has_state_) return "";
    const std::span<int> words(static_cast<int*>(fault_.get()) + slot * words_per_slot(), words_per_slot());
    for (std::size_t number = 1; number < words.size(); ++number) {
      if (words[number] != 0 && std::exchange(words[number], 0) != 0) alarms.raise(stage_.faults[number - 1]);
    }
    return words[0] != 0 ? stage_.faults.at(std::exchange(words[0], 0) - 1) : "";
  }

  /// Held while queueing work.
  std::mutex in_use;
  /// These are under the executable's mutex. With no request in flight, it can move to another stream.
  StreamIdentity identity;
  int requests = 0;
  std::bitset<slot_count> taken_slots;
  /// Whether `capture` has given it its memory.
  std::atomic<bool> is_captured = false;

 private:
  std::size_t words_per_slot() const { return stage_.faults.size() + 1; }

  void make_state(Stream on, int slots) {
    // In pinned memory the host reads the fault words without a transfer.
    fault_ =
        device_.reserve(static_cast<std::int64_t>(sizeof(int) * slots * words_per_slot()), Memory::pinned);
    const RunState state = {0, static_cast<int*>(fault_.get()), static_cast<int>(words_per_slot())};
    std::fill_n(state.fault, slots * words_per_slot(), 0);
    Allocation memory = device_.reserve(sizeof state);
    device_.driver().copy(&state, memory.get(), sizeof state, CopyDirection::to_device, on);
    workspace_.state = std::move(memory);
    has_state_ = true;
  }

  BoundStage& bind(const Call& call) {
    Extents sizes(call.bindings.begin(), call.bindings.end());
    // A prepared request has a graph of its own, which nothing else patches.
    if (call.prepared != 0) sizes.push_back(call.prepared);
    if (BoundStage* known = bound_.find(sizes)) return *known;
    const bool has_room = memory_plan_ && memory_plan_->has_room_for(*stage_.schedule, call.bindings);
    if (has_room && call.prepared == 0 && bound_.newest() != nullptr &&
        bound_.newest()->can_resize_within(*memory_plan_))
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
  std::atomic<bool> has_state_ = false;
  int slot_ = 0;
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

  void run(const Call& call) override {
    if (stage_.launches.empty()) return;
    Call own = with_own_symbols(call);
    const StreamIdentity identity = identify(call.stream);
    if (identity.is_capturing()) {
      own.prepared = 0;
      return capture(own, identity);
    }
    with_bound_stage(own, identity, [&](BoundStage& bound) { bound.run(own); });
  }

  std::vector<StepProfile> profile(const Call& call) override {
    if (stage_.launches.empty()) return {};
    Call own = with_own_symbols(call);
    own.report = nullptr;
    std::vector<StepProfile> profiles;
    with_bound_stage(own, identify(call.stream), [&](BoundStage& bound) { profiles = bound.profile(own); });
    return profiles;
  }

  std::unique_ptr<Executable> with_weights(const Graph& graph) const override {
    std::optional<CompiledStage> stage = stage_.with_weights(weights_of(graph));
    return stage ? std::make_unique<GpuExecutable>(*std::move(stage)) : nullptr;
  }

 private:
  /// One request's share of a context.
  struct Slot final : RunReport {
    /// Under the mutex.
    Slot(GpuExecutable& owner, Context& context) : owner(owner), context(context) {
      ++context.requests;
      if (owner.stage_.faults.empty()) return;
      while (context.taken_slots[number]) ++number;
      context.taken_slots.set(number);
    }
    Slot(const Slot&) = delete;
    Slot& operator=(const Slot&) = delete;
    ~Slot() override {
      const std::lock_guard lock(owner.mutex_);
      --context.requests;
      context.taken_slots.reset(number);
    }

    std::string take(Alarms& alarms) override { return context.take_report(number, alarms); }

    GpuExecutable& owner;
    Context& context;
    int number = 0;
  };

  void with_bound_stage(const Call& call, const StreamIdentity& identity, const auto& use) {
    std::unique_ptr<RunReport> own_report;
    std::unique_ptr<RunReport>& report = call.report != nullptr ? *call.report : own_report;
    if (!report) report = take_slot(identity);
    auto& slot = static_cast<Slot&>(*report);
    const OnDevice scope(stage_.driver());
    {
      const std::lock_guard lock(slot.context.in_use);
      use(slot.context.prepare(call, call.run ? *call.run : runs_++, slot.number));
    }
    if (!own_report) return;
    stage_.driver().synchronize(call.stream);
    Alarms unheard;
    if (const std::string fault = slot.take(call.alarms != nullptr ? *call.alarms : unheard); !fault.empty())
      throw InputError(fault);
  }

  /// Later stages' symbols must not make sizes look new.
  Call with_own_symbols(Call call) const {
    call.bindings = call.bindings.first(std::min<std::size_t>(call.bindings.size(), stage_.symbol_count));
    return call;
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
      if (auto context = weak.lock(); context && context->has_captured(call)) return context;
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
      if (!context || !context->is_captured) continue;
      Alarms alarms;
      const std::string fault = context->take_report(0, alarms);
      if (fault.empty() && !alarms.any()) continue;
      fail<InputError>("in a launch of a captured graph, {}",
                       alarms.any() ? "a value left float16's range or was NaN. Run those inputs outside the "
                                      "graph, and capture it again"
                                    : fault);
    }
  }

  std::unique_ptr<RunReport> take_slot(const StreamIdentity& identity) {
    const std::lock_guard lock(mutex_);
    if (!stage_.faults.empty()) raise_captured_faults();
    auto found = std::find_if(contexts_.begin(), contexts_.end(), [&](const Context& context) {
      return context.identity == identity && !context.taken_slots.all();
    });
    if (found == contexts_.end()) found = std::ranges::find(contexts_, 0, &Context::requests);
    Context& context = found != contexts_.end() ? *found : contexts_.emplace_back(stage_);
    context.identity = identity;
    return std::make_unique<Slot>(*this, context);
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
