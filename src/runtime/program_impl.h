#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "ingot/program.h"
#include "runtime/admission_control.h"
#include "runtime/buckets.h"
#include "runtime/plan_cache.h"
#include "runtime/range_guard.h"
#include "runtime/results.h"
#include "runtime/seeds.h"
#include "runtime/state.h"

namespace ingot {
namespace runtime {

/// Keys of a saved program's cache, each followed by a weight's name: one that saving has left out, and a
/// scale or zero point that it has made codes with.
constexpr std::string_view weight_notes_prefix = "weights/";
constexpr std::string_view unused_prefix = "weights/unused/";
constexpr std::string_view frozen_prefix = "weights/frozen/";

/// One request, checked.
struct Job {
  /// Without the state's.
  const Values& arguments;
  const Delivery& delivery;
  /// Null if the Program has none. Its turn is held.
  State::Impl* state = nullptr;
  /// Whether the caller lets it return with its work queued.
  bool may_queue = false;
  /// A prepared request has one shape, so padding it would spare no graph.
  bool may_pad = true;
  /// Set once all that is left to fail is the request itself.
  bool has_started = false;
  /// Set if it has returned with its work queued.
  std::shared_ptr<Outcome> outcome;
  std::shared_ptr<const std::vector<Overwritten>> undo_log;
};

}  // namespace runtime

struct Program::Impl {
  /// Checks the options against the model, and opens the target. Prepares no plan.
  Impl(Model source, const Options& options, const runtime::OpenTarget& open);

  static Impl& of(const Program& program) { return *program.impl_; }
  /// The State that a request would use. Null if the Program has none.
  static std::shared_ptr<State::Impl> state_of(const Program& program, const std::optional<State>& given) {
    return program.state_for(given);
  }

  /// Prepares the plan for plausible sizes, if the model lowers with them.
  void prepare_likely_plan();
  /// For a request without buffers. The signature covers the state.
  std::shared_ptr<const runtime::Plan> prepare(Signature signature);
  /// Times the stages into `profile`, if it is given.
  Outputs run(const Inputs& request, const RunOptions& options, std::shared_ptr<State::Impl> state,
              std::vector<runtime::StageProfile>* profile);
  Outputs serve(runtime::Job& job, runtime::Queue& queue);
  /// Before a request's work: learns from the earlier ones that have failed, and raises what nothing else
  /// will.
  void hear_of_earlier_requests(const runtime::Queue& queue, bool waits);
  void require_device() const;

  std::shared_ptr<State::Impl> new_state(std::map<std::string, Tensor> first_values) const;
  /// Those of the caller's buffers, and then the state's.
  std::vector<Tie> ties_of(std::span<const Tie> buffers) const;
  /// The request's arguments, and then the state's.
  runtime::Values with_state(const runtime::Values& arguments, State::Impl& state) const;
  /// What a request is charged against the memory limit.
  std::int64_t working_bytes(const runtime::Values& arguments, std::span<const Tie> ties,
                             const runtime::Queue& queue);

  /// With the outputs that a plan gives.
  const Options plan_options;
  /// A plan's inputs and outputs end with the state's. A request's do not.
  const std::vector<ValueInfo> plan_inputs;
  const std::vector<ValueInfo> inputs;
  std::vector<ValueInfo> outputs;
  runtime::Engine engine;
  runtime::PlanCache plans;
  runtime::RowProofs proofs{plans};
  runtime::Buckets buckets;
  runtime::ForkWatch forks;
  runtime::RangeGuard ranges{engine, plans};
  std::optional<runtime::AdmissionControl> admission;
  /// For a loaded Program, the entries under `weight_notes_prefix`.
  CacheEntries weight_notes;
  /// What this Program's States know it by.
  const std::shared_ptr<const void> token = std::make_shared<int>();
  /// Null if there is no state.
  std::shared_ptr<State::Impl> own_state;

 private:
  Impl(const std::shared_ptr<const Model>& model, const Options& options, const runtime::OpenTarget& open);
};

namespace runtime {

/// Sets the calling thread's OpenMP team size while it lives.
class ThreadCount {
 public:
  explicit ThreadCount(std::optional<int> threads);
  ThreadCount(const ThreadCount&) = delete;
  ThreadCount& operator=(const ThreadCount&) = delete;
  ~ThreadCount();

 private:
  std::optional<int> previous_;
};

}  // namespace runtime
}  // namespace ingot
