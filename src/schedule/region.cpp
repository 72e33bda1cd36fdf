#include "schedule/region.h"

#include <algorithm>

#include "base/check.h"

namespace ingot {

Dataflow::Dataflow(const Schedule& schedule)
    : schedule_(schedule), readers_(schedule.buffers.size()), writers_(schedule.buffers.size()) {
  for (int i = 0; i < std::ssize(schedule.steps); ++i) {
    for (const View* view : reads_of(schedule.steps[i])) readers_[view->buffer].push_back(i);
    for (const View* view : writes_of(schedule.steps[i])) writers_[view->buffer].push_back(i);
  }
}

// No memory is reused until scratch is packed, so a part can be put off for as long as nothing needs its
// results.
std::optional<Step> Dataflow::join(const Region& region) const {
  const std::vector<int>& steps = region.steps;
  INGOT_CHECK(steps.size() > 1 && std::ranges::adjacent_find(steps, std::greater_equal()) == steps.end());
  const auto is_inside = [&](int step) { return std::ranges::binary_search(steps, step); };
  Step joined;
  for (const int position : steps) {
    for (const View* view : writes_of(joined.parts.emplace_back(schedule_.steps.at(position)))) {
      const int buffer = view->buffer;
      const auto is_too_early = [&](int step) {
        return step > position && step < steps.back() && !is_inside(step);
      };
      if (std::ranges::any_of(readers(buffer), is_too_early)) return std::nullopt;
      if (schedule_.buffers[buffer].kind == Buffer::Kind::scratch &&
          std::ranges::all_of(readers(buffer), is_inside) && std::ranges::all_of(writers(buffer), is_inside))
        joined.private_buffers.push_back(buffer);
    }
  }
  const Step& main = main_part(joined);
  joined.name = main.name;
  for (const Step& part : joined.parts) {
    if (!main.name.starts_with(part.name)) joined.name += ", " + part.name;
  }
  return joined;
}

}  // namespace ingot
