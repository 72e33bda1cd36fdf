#include "targets/gpu/execution/compiled_stage.h"

#include <algorithm>
#include <map>
#include <set>

#include "base/check.h"
#include "targets/gpu/device/weight_upload.h"

namespace ingot::gpu {
namespace {

/// Lists the buffers that `plan` needs beyond those of the step's own views.
void set_temporaries(Step& step, const StepPlan& plan, const std::vector<Buffer>& buffers) {
  std::set<int> listed(step.temporaries.begin(), step.temporaries.end());
  for (const View* view : reads_of(step)) listed.insert(view->buffer);
  for (const View* view : writes_of(step)) listed.insert(view->buffer);
  for (const ReadyLaunch& launch : plan.launches) {
    for (const int buffer : launch.buffers()) {
      const Buffer::Kind kind = buffers.at(buffer).kind;
      const bool is_writable = kind == Buffer::Kind::scratch || kind == Buffer::Kind::counters;
      if (is_writable && listed.insert(buffer).second) step.temporaries.push_back(buffer);
    }
  }
}

void add_launch(CompiledStage& stage, ReadyLaunch launch) {
  if (const Kernel* kernel = launch.kernel()) {
    launch.first_fault = static_cast<int>(stage.faults.size()) + 1;
    stage.faults.insert(stage.faults.end(), kernel->faults.begin(), kernel->faults.end());
    stage.uses_run_count |= kernel->uses_run_count;
  }
  stage.launches.push_back(std::move(launch));
}

/// The positions of the launches that name each buffer.
std::map<int, std::vector<int>> users_of_buffers(const std::vector<ReadyLaunch>& launches) {
  std::map<int, std::vector<int>> users;
  for (int i = 0; i < std::ssize(launches); ++i) {
    for (const int buffer : launches[i].buffers()) {
      std::vector<int>& its_users = users[buffer];
      if (its_users.empty() || its_users.back() != i) its_users.push_back(i);
    }
  }
  return users;
}

/// A captured library call cannot be patched, and a kernel's patch costs about half of its launch.
bool suits_patching(const CompiledStage& stage) {
  std::size_t symbolic = 0;
  for (const ReadyLaunch& launch : stage.launches) {
    const auto is_fixed = [&](int buffer) { return stage.schedule->buffers[buffer].bytes.is_constant(); };
    if (std::ranges::all_of(launch.buffers(), is_fixed)) continue;
    if (launch.kernel() == nullptr) return false;
    ++symbolic;
  }
  return symbolic > 0 && 2 * symbolic <= stage.launches.size();
}

/// `values` go by the stage's `constant_numbers`.
void place_constants(CompiledStage& stage, std::span<const Weight> values) {
  const Session& session = *stage.session;
  stage.constants.resize(stage.schedule->buffers.size());
  if (!session.device) return;
  const std::vector<Allocation> copies =
      resident_weights(*session.device, values, session.settings.isolate_buffers);
  for (std::size_t i = 0; i < copies.size(); ++i) stage.constants[stage.constant_numbers[i]] = copies[i];
}

}  // namespace

CompiledStage::CompiledStage(std::shared_ptr<Session> its_session, std::unique_ptr<Schedule> its_schedule,
                             std::vector<StepPlan> plans, std::span<const Weight> graph_weights)
    : session(std::move(its_session)),
      schedule(std::move(its_schedule)),
      symbol_count(schedule->symbols->count()) {
  for (std::size_t i = 0; i < plans.size(); ++i) {
    INGOT_CHECK(!plans[i].launches.empty());
    set_temporaries(schedule->steps[i], plans[i], schedule->buffers);
    first_launch.push_back(static_cast<int>(launches.size()));
    candidate_names.push_back(plans[i].candidate);
    for (ReadyLaunch& launch : plans[i].launches) add_launch(*this, std::move(launch));
  }
  first_launch.push_back(static_cast<int>(launches.size()));

  for (const auto& [number, users] : users_of_buffers(launches)) {
    const Buffer& buffer = schedule->buffers[number];
    is_static &= buffer.bytes.is_constant();
    if (buffer.kind == Buffer::Kind::constant) constant_numbers.push_back(number);
    if (buffer.kind == Buffer::Kind::counters) counters.push_back(number);
    if (buffer.kind == Buffer::Kind::input || buffer.kind == Buffer::Kind::output) {
      for (const int user : users) INGOT_CHECK(launches[user].kernel() != nullptr);
      ports.push_back({number, buffer.kind == Buffer::Kind::output, buffer.port, users});
    }
  }
  patches_sizes = suits_patching(*this);

  std::vector<Weight> values;
  for (const int number : constant_numbers) values.push_back(schedule->buffers[number].value);
  for (Buffer& buffer : schedule->buffers) buffer.value = {};
  if (!schedule->has_read_weights) derivation = Derivation::of(values, graph_weights);
  place_constants(*this, values);
}

std::optional<CompiledStage> CompiledStage::with_weights(std::span<const Weight> graph_weights) const {
  const auto values = derivation ? derivation->applied_to(graph_weights) : std::nullopt;
  if (!values) return std::nullopt;
  CompiledStage stage = *this;
  place_constants(stage, *values);
  return stage;
}

}  // namespace ingot::gpu
