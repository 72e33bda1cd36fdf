#include "schedule/prologues.h"

#include <algorithm>

namespace ingot {
namespace {

/// Whether the step is a loop that stores just the elements of `image`, pixel by pixel.
bool only_fills(const Step& step, const View& image) {
  const Fused& loop = step.fused;
  if (step.op || loop.reduced_rank > 0 || loop.stores.size() != 1) return false;
  const View& stored = loop.stores[0].view;
  const auto is_indexed = [](const Instruction& instruction) { return instruction.index >= 0; };
  return stored.dtype == image.dtype && stored.offset == 0 && image.offset == 0 && is_dense(stored) &&
         is_dense(image, channels_last_order(image.rank())) &&
         product(stored.shape) == product(image.shape) && pixel_rank(loop, image) >= 0 &&
         std::ranges::none_of(loop.instructions, is_indexed);
}

}  // namespace

std::vector<Region> prologue_regions(const Dataflow& flow) {
  const Schedule& schedule = flow.schedule();
  std::vector<Region> regions;
  for (int i = 0; i < std::ssize(schedule.steps); ++i) {
    const Step& step = schedule.steps[i];
    if (!step.op || !std::holds_alternative<op::Conv>(*step.op)) continue;
    const View& image = step.inputs[0];
    const std::vector<int>& writers = flow.writers(image.buffer);
    const bool is_private = schedule.buffers[image.buffer].kind == Buffer::Kind::scratch &&
                            writers.size() == 1 && flow.readers(image.buffer).size() == 1;
    if (is_private && only_fills(schedule.steps[writers[0]], image)) regions.push_back({{writers[0], i}});
  }
  return regions;
}

// Negative if no axis of the loop starts where a pixel does.
int pixel_rank(const Fused& prologue, const View& image) {
  int rank = static_cast<int>(prologue.shape.size());
  while (rank >= 0 && product(std::span(prologue.shape).subspan(rank)) != image.shape[1]) --rank;
  return rank;
}

}  // namespace ingot
