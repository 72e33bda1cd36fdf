// The sub-pixel decomposition of a strided transposed convolution. As one implicit GEMM, half or more of the
// taps of each output would fall between inputs and multiply zeros.
#include "targets/gpu/providers/matrix/phases.h"

#include <algorithm>
#include <iterator>
#include <memory>

#include "base/check.h"

namespace ingot::gpu {
namespace {

/// Each phase is a launch.
constexpr std::int64_t most_phases = 16;

bool has_phases(const Step& step, const Schedule& schedule) {
  const auto* conv = std::get_if<op::Conv>(&*step.op);
  if (conv == nullptr || !conv->transposed || !schedule.is_constant(step.inputs[1])) return false;
  std::int64_t phases = 1;
  for (const WindowAxis& axis : conv->window) {
    // Every phase needs a tap and an output.
    if ((axis.dilation != 1 && axis.stride != 1) || !axis.pad.is_constant() || axis.size < axis.stride ||
        axis.stride > most_phases / phases || decide_less(axis.output, axis.stride)) {
      return false;
    }
    phases *= axis.stride;
  }
  return true;
}

void keep_every(View& view, int axis, std::int64_t first, std::int64_t step, const Dim& count) {
  view.offset += view.strides[axis] * first;
  view.strides[axis] *= step;
  view.shape[axis] = count;
}

/// Keeps outputs first + j * stride of one axis. Output o takes tap k from input (o + pad - k) / stride, so
/// walking the taps backwards walks the inputs forwards.
Step phase_along(Step step, int spatial_axis, std::int64_t first) {
  WindowAxis& axis = std::get<op::Conv>(*step.op).window[spatial_axis];
  const std::int64_t first_tap = floor_mod(axis.pad + first, axis.stride).sample();
  const std::int64_t taps = divide_up(axis.size - first_tap, axis.stride);
  const std::int64_t last_tap = first_tap + (taps - 1) * axis.stride;
  const Dim outputs = ceil_div(axis.output - first, axis.stride);
  keep_every(step.inputs[1], spatial_axis + 2, last_tap, -axis.stride, taps);
  for (View* view : step.fused.views()) keep_every(*view, spatial_axis + 2, first, axis.stride, outputs);
  step.fused.shape[spatial_axis + 2] = outputs;
  axis = {taps, 1, axis.dilation, floor_div(Dim(last_tap * axis.dilation - first) - axis.pad, axis.stride),
          outputs};
  return step;
}

/// Adds their weights to the schedule.
std::vector<Step> split_into_phases(const Step& step, Schedule& schedule) {
  if (!has_phases(step, schedule)) return {};
  const std::vector<WindowAxis>& window = std::get<op::Conv>(*step.op).window;
  std::vector<Step> phases = {step};
  for (int axis = 0; axis < std::ssize(window); ++axis) {
    std::vector<Step> finer;
    for (const Step& phase : phases) {
      for (std::int64_t first = 0; first < window[axis].stride; ++first)
        finer.push_back(phase_along(phase, axis, first));
    }
    phases = std::move(finer);
  }
  for (Step& phase : phases) {
    std::get<op::Conv>(*phase.op).transposed = false;
    View& w = phase.inputs[1];
    const AxisOrder order = channels_last_order(w.rank());
    const int buffer = schedule.add_constant(schedule.weight(transposed(w, order))).buffer;
    w = dense_view(buffer, {w.dtype, w.shape}, order);
  }
  return phases;
}

}  // namespace

void add_phase_candidates(const StepRequest& request, std::vector<Candidate> (*offers)(const StepRequest&),
                          std::vector<Candidate>& candidates) {
  const auto phases =
      std::make_shared<const std::vector<Step>>(split_into_phases(request.step, request.schedule));
  std::vector<std::vector<Candidate>> by_phase;
  for (const Step& phase : *phases)
    by_phase.push_back(offers({request.schedule, phase, request.chip, request.allow_tf32}));
  if (by_phase.empty()) return;
  for (const Candidate& first : by_phase.front()) {
    std::vector<Candidate> parts;
    double microseconds = 0;
    for (const std::vector<Candidate>& choices : by_phase) {
      const auto same = std::ranges::find(choices, first.name, &Candidate::name);
      if (same == choices.end()) break;
      parts.push_back(*same);
      microseconds += same->microseconds;
    }
    if (parts.size() < by_phase.size()) continue;
    // The parts refer to `phases`, which this keeps alive.
    const auto build = [phases, parts] {
      std::vector<Launch> launches;
      for (const Candidate& part : parts) std::ranges::move(part.build(), std::back_inserter(launches));
      return launches;
    };
    candidates.push_back({first.name + ", in phases", first.family, microseconds, build});
  }
}

}  // namespace ingot::gpu
