#include "targets/gpu/tuning/directions.h"

#include <algorithm>

namespace ingot::gpu {
namespace {

/// Returns whether the step's last launch, which stores its results, now runs backwards.
bool turn_around(StepPlan& plan) {
  auto* kernel = std::get_if<Kernel>(&plan.launches.back().launch);
  if (kernel == nullptr || kernel->backwards_argument < 0) return false;
  kernel->sizes[kernel->backwards_argument] = [](Bindings) { return std::int64_t{1}; };
  return true;
}

}  // namespace

void alternate_directions(const Schedule& schedule, std::span<StepPlan> plans) {
  struct Touch {
    int step = -1;
    bool was_backwards = false;
  };
  std::vector<Touch> touches(schedule.buffers.size());
  for (int i = 0; i < std::ssize(plans); ++i) {
    const Step& step = schedule.steps[i];
    Touch latest;
    for (const View* view : reads_of(step)) {
      if (!schedule.is_constant(*view))
        latest = std::ranges::max(latest, touches[view->buffer], {}, &Touch::step);
    }
    const Touch own = {i, !latest.was_backwards && turn_around(plans[i])};
    for (const View* view : reads_of(step)) touches[view->buffer] = own;
    for (const View* view : writes_of(step)) touches[view->buffer] = own;
  }
}

}  // namespace ingot::gpu
