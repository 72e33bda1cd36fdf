#include "targets/gpu/execution/bound_stage.h"

#include <algorithm>
#include <atomic>

#include "base/check.h"
#include "base/log.h"
#include "targets/gpu/execution/replay_check.h"
#include "targets/gpu/execution/roofline.h"

namespace ingot::gpu {
namespace {

/// A NaN in every float type that has one, and -1 as an index.
constexpr std::uint8_t poison = 0xff;
/// Of a Packing's offsets too.
constexpr std::int64_t placement_alignment = 256;
/// A memory plan that has had room for this many sizes in a row is likely to last long enough to repay a
/// graph capture.
constexpr int resizes_before_capture = 4;

std::uintptr_t address_in(const Call& call, const CompiledStage::Port& port) {
  return reinterpret_cast<std::uintptr_t>((port.is_output ? call.outputs : call.inputs)[port.number].data());
}

/// Whether a step that moves at least so much can run beside earlier ones that do too.
bool has_large_branch(const Schedule& schedule, const std::vector<std::vector<int>>& waits, Bindings bindings,
                      std::int64_t least_bytes) {
  const auto bytes_of = [&](int step) { return work_of(schedule.steps[step], bindings).bytes; };
  for (int step = 1; step < std::ssize(waits); ++step) {
    const int last_awaited = waits[step].empty() ? -1 : std::ranges::max(waits[step]);
    if (last_awaited == step - 1 || bytes_of(step) < least_bytes) continue;
    std::int64_t beside = 0;
    for (int other = step - 1; other > last_awaited; --other) {
      beside += bytes_of(other);
      if (beside >= least_bytes) return true;
    }
  }
  return false;
}

void raise_to(std::atomic<std::int64_t>& counter, std::int64_t value) {
  for (std::int64_t seen = counter; seen < value && !counter.compare_exchange_weak(seen, value);) {
  }
}

}  // namespace

MemoryPlan::MemoryPlan(const CompiledStage& stage, Bindings bindings)
    : bindings(bindings.begin(), bindings.end()), scratch(pack_scratch(*stage.schedule, bindings)) {
  for (const int buffer : stage.counters) {
    counters_offsets.push_back(counters_bytes);
    counters_bytes += round_up(stage.schedule->buffers[buffer].bytes.evaluate(bindings), placement_alignment);
  }
  const std::vector<Buffer>& buffers = stage.schedule->buffers;
  for (int i = 0; i < std::ssize(buffers); ++i) {
    const bool is_placed = scratch.offsets[i] >= 0 || buffers[i].kind == Buffer::Kind::counters;
    if (is_placed && !buffers[i].bytes.is_constant())
      rooms.emplace_back(i, round_up(buffers[i].bytes.evaluate(bindings), placement_alignment));
  }
  raise_to(stage.session->counters.scratch_bytes, scratch.bytes);
  raise_to(stage.session->counters.live_bytes, scratch.live_bytes);
}

bool MemoryPlan::has_room_for(const Schedule& schedule, Bindings bindings) const {
  return std::all_of(rooms.begin(), rooms.end(), [&](const auto& room) {
    return schedule.buffers[room.first].bytes.evaluate(bindings) <= room.second;
  });
}

BoundStage::BoundStage(const CompiledStage& stage, std::shared_ptr<const MemoryPlan> memory_plan,
                       const Workspace& workspace, const Call& call)
    : stage_(stage), memory_plan_(std::move(memory_plan)), prepared_(call.prepared) {
  placement_.bindings.assign(call.bindings.begin(), call.bindings.end());
  placement_.state = address_of(workspace.state);
  place_buffers(workspace, call);
  launches_.reserve(stage.launches.size());
  const Replay replay = stage.session->settings.replay;
  const bool replays = replay == Replay::all || (replay == Replay::straight && !call.is_in_loop);
  // Graph capture costs more than it saves on sizes that never come again.
  runs_until_capture_ = !replays ? -1 : stage.is_static || prepared_ != 0 ? 0 : 1;
}

void BoundStage::place_buffers(const Workspace& workspace, const Call& call) {
  const std::vector<Buffer>& buffers = stage_.schedule->buffers;
  const bool isolate = stage_.session->settings.isolate_buffers;
  GpuDevice& device = *stage_.session->device;
  std::vector<std::uintptr_t>& addresses = placement_.addresses;
  addresses.resize(buffers.size());
  for (std::size_t i = 0; i < buffers.size(); ++i) {
    const std::int64_t offset = memory_plan_->scratch.offsets[i];
    if (offset < 0) {
      addresses[i] = address_of(stage_.constants[i]);
    } else if (isolate) {
      const std::int64_t bytes = buffers[i].bytes.evaluate(call.bindings);
      addresses[i] = address_of(isolated_scratch_.emplace_back(device.reserve(bytes)));
    } else {
      addresses[i] = address_of(workspace.scratch) + offset;
    }
  }
  for (std::size_t i = 0; i < stage_.counters.size(); ++i) {
    const int buffer = stage_.counters[i];
    if (isolate) {
      const std::int64_t bytes = buffers[buffer].bytes.evaluate(call.bindings);
      addresses[buffer] = address_of(isolated_counters_.emplace_back(device.reserve(bytes)));
      device.driver().fill(at_address(addresses[buffer]), 0, bytes, call.stream);
    } else {
      addresses[buffer] = address_of(workspace.counters) + memory_plan_->counters_offsets[i];
    }
  }
  for (const CompiledStage::Port& port : stage_.ports) addresses[port.buffer] = address_in(call, port);
}

void BoundStage::bind_launches(std::size_t end) {
  while (launches_.size() < end) launches_.emplace_back(stage_.launches[launches_.size()], placement_);
}

void BoundStage::follow_ports(const Call& call) {
  for (const CompiledStage::Port& port : stage_.ports) {
    const std::uintptr_t address = address_in(call, port);
    if (address == placement_.addresses[port.buffer]) continue;
    placement_.addresses[port.buffer] = address;
    for (const int user : port.users) {
      if (user < std::ssize(launches_)) launches_[user].follow(port.buffer);
      note_change(user);
    }
  }
}

void BoundStage::note_change(int launch) {
  if (graph_ && std::find(changed_.begin(), changed_.end(), launch) == changed_.end())
    changed_.push_back(launch);
}

bool BoundStage::can_resize_within(const MemoryPlan& memory_plan) const {
  // Isolated buffers have no room to spare.
  return stage_.patches_sizes && prepared_ == 0 && memory_plan_.get() == &memory_plan &&
         (memory_plan.rooms.empty() || !stage_.session->settings.isolate_buffers);
}

void BoundStage::resize(const Call& call) {
  placement_.bindings.assign(call.bindings.begin(), call.bindings.end());
  for (const CompiledStage::Port& port : stage_.ports)
    placement_.addresses[port.buffer] = address_in(call, port);
  for (int i = 0; i < std::ssize(launches_); ++i) {
    if (launches_[i].resize()) note_change(i);
  }
  if (runs_until_capture_ == 0 && ++resizes_ < resizes_before_capture) runs_until_capture_ = 1;
}

void BoundStage::poison_scratch(Stream stream) {
  const std::vector<Buffer>& buffers = stage_.schedule->buffers;
  for (std::size_t i = 0; i < buffers.size(); ++i) {
    if (memory_plan_->scratch.offsets[i] < 0) continue;
    stage_.driver().fill(at_address(placement_.addresses[i]), poison,
                         buffers[i].bytes.evaluate(placement_.bindings), stream);
  }
}

void BoundStage::run(const Call& call) {
  if (prepared_ == 0) follow_ports(call);
  if (runs_until_capture_ >= 0 && runs_until_capture_-- == 0) try_capture(call);
  if (!isolated_scratch_.empty()) poison_scratch(call.stream);
  if (graph_) update_graph();
  if (graph_) {
    replay(call.stream);
  } else {
    run_eagerly(call.stream);
  }
}

void BoundStage::run_in_callers_capture(const Call& call) {
  follow_ports(call);
  run_eagerly(call.stream);
}

void BoundStage::run_eagerly(Stream stream) {
  const bool pdl = stage_.session->uses_pdl();
  // At new sizes, each step is bound while the device runs those before it.
  for (std::size_t step = 1; step < stage_.first_launch.size(); ++step) {
    const NamedRange range(stage_.driver(), stage_.schedule->steps[step - 1].name.c_str());
    bind_launches(stage_.first_launch[step]);
    for (int i = stage_.first_launch[step - 1]; i < stage_.first_launch[step]; ++i) {
      launches_[i].launch(stage_.driver(), stream,
                          pdl && i > 0 && may_overlap(launches_[i - 1], launches_[i]));
    }
  }
  stage_.session->counters.launches += std::ssize(launches_);
}

void BoundStage::update_graph() {
  try {
    for (const int launch : changed_) graph_->update(launch, launches_[launch].kernel_start());
  } catch (const DeviceError& error) {
    drop_graph(error.what());
  }
  changed_.clear();
}

void BoundStage::drop_graph(const std::string& cause) {
  graph_.reset();
  log_at(LogLevel::warning, "a plan's replay has failed, so its kernels are launched one by one: {}", cause);
}

void BoundStage::replay(Stream stream) {
  const NamedRange range(stage_.driver(), "ingot replay");
  graph_->launch(stream);
  ++stage_.session->counters.replays;
}

void BoundStage::try_capture(const Call& call) {
  const Session& session = *stage_.session;
  // What the eager run left in scratch must not stand in for what the replay fails to write.
  const auto replay_afresh = [&] {
    poison_scratch(call.stream);
    replay(call.stream);
  };
  std::string failure;
  try {
    capture();
    if (const std::optional<double> tolerance = session.settings.verify_replay) {
      failure =
          compare_replay(*session.device, call, *tolerance, [&] { run_eagerly(call.stream); }, replay_afresh);
    }
  } catch (const DeviceError& error) {
    failure = error.what();
  }
  if (!failure.empty()) drop_graph(failure);
}

void BoundStage::capture() {
  bind_launches(stage_.launches.size());
  const Session& session = *stage_.session;
  const std::vector<int>& first_launch = stage_.first_launch;
  std::vector<std::vector<int>> waits;
  // At the memory plan's own sizes, so that the order holds for all that fit in it.
  if (session.settings.side_by_side)
    waits = step_dependencies(*stage_.schedule, memory_plan_->scratch, memory_plan_->bindings);
  const bool branches =
      has_large_branch(*stage_.schedule, waits, placement_.bindings, session.settings.least_branch_bytes);

  std::unique_ptr<GraphCapture> graph = stage_.driver().begin_graph_capture();
  for (std::size_t step = 0; step + 1 < first_launch.size(); ++step) {
    for (int i = first_launch[step]; i < first_launch[step + 1]; ++i) {
      std::vector<int> after;
      if (branches && i == first_launch[step]) {
        for (const int earlier : waits[step]) after.push_back(first_launch[earlier + 1] - 1);
      } else if (i > 0) {
        after.push_back(i - 1);
      }
      const auto overlaps = [&](int earlier) { return may_overlap(launches_[earlier], launches_[i]); };
      const bool dependent =
          session.uses_pdl() && !after.empty() && std::all_of(after.begin(), after.end(), overlaps);
      launches_[i].capture(*graph, after, dependent);
    }
  }
  graph->finish();
  graph_ = std::move(graph);
}

std::vector<StepProfile> BoundStage::profile(const Call& call) {
  const Session& session = *stage_.session;
  // A step gives the same results again, but for an Update's undo log, so each can be repeated in its turn.
  // That hides the cost of starting a replay.
  const int repeats = platform_settings(session.platform).time_candidates ? 10 : 1;
  follow_ports(call);
  bind_launches(stage_.launches.size());
  const std::vector<std::vector<int>> sources = step_sources(*stage_.schedule);
  const Packing packing = pack_scratch(*stage_.schedule, call.bindings);
  std::vector<StepProfile> profiles;
  for (std::size_t i = 0; i < stage_.candidate_names.size(); ++i) {
    const auto its_launches =
        std::span(launches_).first(stage_.first_launch[i + 1]).subspan(stage_.first_launch[i]);
    std::vector<BoundLaunch> repeated;
    for (int repeat = 0; repeat < repeats; ++repeat)
      repeated.insert(repeated.end(), its_launches.begin(), its_launches.end());
    // The device must be busy while the timed replay is queued, or the host's delay would count.
    const auto keep_busy = [&] {
      if (repeats == 1) return;
      for (const BoundLaunch& launch : repeated) launch.launch(stage_.driver(), call.stream, false);
    };
    const double microseconds =
        time_in_order(stage_.driver(), repeated, call.stream, session.uses_pdl(), keep_busy);
    const Step& step = stage_.schedule->steps[i];
    const Work work = work_of(step, call.bindings);
    profiles.push_back({step.name, text("{}: {}", describe(step), stage_.candidate_names[i]),
                        microseconds / repeats / 1000, work.flops, work.bytes,
                        roofline_milliseconds(step, work, session), sources[i], packing.live_by_step[i]});
  }
  return profiles;
}

}  // namespace ingot::gpu
