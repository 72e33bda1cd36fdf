#include "schedule/bags.h"

#include <algorithm>
#include <cstddef>
#include <iterator>
#include <map>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "base/format.h"

namespace ingot {
namespace {

/// What the tables of one kernel have in common.
std::string kind_of(const Step& bag) {
  op::EmbeddingBag op = std::get<op::EmbeddingBag>(*bag.op);
  op.padding = -1;
  std::string kind =
      text("{} {}", to_string(Op(op)),
           vector_width(bag.inputs[0], 1, static_cast<int>(16 / size_of(bag.inputs[0].dtype))));
  for (const View& input : bag.inputs) kind += text(" {}", input.dtype);
  return kind;
}

/// For each step, how many bags lie one behind another on the way to it, itself included.
std::vector<int> bag_depths(const Schedule& schedule) {
  std::vector<int> of_buffers(schedule.buffers.size());
  std::vector<int> depths;
  int deepest = 0;
  for (const Step& step : schedule.steps) {
    int depth = 0;
    for (const View* view : reads_of(step)) depth = std::max(depth, of_buffers[view->buffer]);
    // An Update must stay behind all that reads the rows that it replaces.
    if (step.op && std::holds_alternative<op::Update>(*step.op)) depth = deepest;
    depth += is_bag(step) ? 1 : 0;
    for (const View* view : writes_of(step))
      of_buffers[view->buffer] = std::max(of_buffers[view->buffer], depth);
    deepest = std::max(deepest, depth);
    depths.push_back(depth);
  }
  return depths;
}

}  // namespace

bool is_bag(const Step& step) { return step.op && std::holds_alternative<op::EmbeddingBag>(*step.op); }

void put_bags_together(Schedule& schedule) {
  if (std::ranges::count_if(schedule.steps, is_bag) < 2) return;
  const std::vector<int> depths = bag_depths(schedule);
  std::multimap<std::pair<int, bool>, Step> ordered;
  for (std::size_t i = 0; i < depths.size(); ++i) {
    const std::pair place(depths[i], !is_bag(schedule.steps[i]));
    ordered.emplace(place, std::move(schedule.steps[i]));
  }
  schedule.steps.clear();
  for (auto& [place, step] : ordered) schedule.steps.push_back(std::move(step));
}

std::vector<Region> bag_regions(const Dataflow& flow) {
  const std::vector<Step>& steps = flow.schedule().steps;
  if (std::ranges::count_if(steps, is_bag) < 2) return {};
  const std::vector<int> depths = bag_depths(flow.schedule());
  std::map<std::pair<int, std::string>, Region> by_kind;
  for (int i = 0; i < std::ssize(steps); ++i) {
    if (is_bag(steps[i])) by_kind[{depths[i], kind_of(steps[i])}].steps.push_back(i);
  }
  std::vector<Region> regions;
  for (auto& [kind, region] : by_kind) {
    if (region.steps.size() > 1) regions.push_back(std::move(region));
  }
  return regions;
}

}  // namespace ingot
