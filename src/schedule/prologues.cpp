#include "schedule/prologues.h"

#include <algorithm>

namespace ingot {
namespace {

/// Negative if no axis of the loop starts where a pixel does.
int axes_before_channels(const Fused& loop, const View& image) {
  int rank = static_cast<int>(loop.shape.size());
  while (rank >= 0 && product(std::span(loop.shape).subspan(rank)) != image.shape[1]) --rank;
  return rank;
}

/// Whether the step is a loop that stores just the elements of `image`, pixel by pixel.
bool only_fills(const Step& step, const View& image) {
  const Fused& loop = step.fused;
  if (step.op || loop.reduced_rank > 0 || loop.stores.size() != 1) return false;
  const View& stored = loop.stores[0].view;
  const auto is_indexed = [](const Instruction& instruction) { return instruction.index >= 0; };
  return stored.dtype == image.dtype && stored.offset == 0 && image.offset == 0 && is_dense(stored) &&
         is_dense(image, channels_last_order(image.rank())) &&
         product(stored.shape) == product(image.shape) && axes_before_channels(loop, image) >= 0 &&
         std::ranges::none_of(loop.instructions, is_indexed);
}

}  // namespace

void attach_prologues(Schedule& schedule, const std::function<bool(const Step&)>& is_wanted) {
  std::vector<int> uses(schedule.buffers.size());
  std::vector<Step*> writers(schedule.buffers.size());
  for (Step& step : schedule.steps) {
    for (const View* view : reads_of(step)) ++uses[view->buffer];
    for (const View* view : writes_of(step)) {
      ++uses[view->buffer];
      writers[view->buffer] = &step;
    }
  }
  for (Step& step : schedule.steps) {
    if (!step.op || !std::holds_alternative<op::Conv>(*step.op)) continue;
    const View& image = step.inputs[0];
    Step* writer = writers[image.buffer];
    const bool is_private = schedule.buffers[image.buffer].kind == Buffer::Kind::scratch &&
                            uses[image.buffer] == 2 && writer != nullptr;
    if (!is_private || !only_fills(*writer, image)) continue;
    step.prologue = writer->fused;
    if (!is_wanted(step)) {
      step.prologue.reset();
      continue;
    }
    if (!step.name.starts_with(writer->name)) step.name += ", " + writer->name;
    *writer = {};
  }
  std::erase_if(schedule.steps, [](const Step& step) { return !step.op && step.fused.stores.empty(); });
}

int pixel_rank(const Step& step) { return axes_before_channels(step.prologue.value(), step.inputs[0]); }

}  // namespace ingot
