// A GroupNorm that is too large to hold on the chip reads its tensor twice. The convolution that makes the
// tensor can spare the first read: its epilogue leaves sums of what it stores, and a small loop joins them.
#include <algorithm>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "schedule/region.h"
#include "targets/gpu/codegen/loop_source.h"
#include "targets/gpu/codegen/point_code.h"
#include "targets/gpu/codegen/tile_code.h"
#include "targets/gpu/providers/loops/families.h"
#include "targets/gpu/providers/loops/moments.h"
#include "targets/gpu/providers/norms/fusion.h"

namespace ingot::gpu {
namespace {

using Kind = Instruction::Kind;

/// What the norm reads, as [pixels of all images, channels], if it reads that as it is.
std::optional<View> input_of(const GroupNorm& norm) {
  const Instruction& widened = norm.loop.instructions[norm.value];
  if (widened.kind != Kind::cast) return std::nullopt;
  const Instruction& load = norm.loop.instructions[widened.operands[0]];
  if (load.kind != Kind::load || !reads_of(load).empty()) return std::nullopt;
  const Shape& shape = norm.loop.shape;
  return reshaped(transposed(load.view, std::vector{0, 2, 1, 3}), {shape[0] * shape[2], shape[1] * shape[3]});
}

/// Whether the statistics need more than the sums, and so perhaps what is computed after the producer.
bool need_loads(const GroupNorm& norm, const std::vector<Store>& statistics) {
  std::vector<int> values;
  for (const Store& statistic : statistics) values.push_back(statistic.value);
  const std::vector<bool> needed = needed_by(norm.loop, values, /*through_loads=*/false);
  return std::ranges::any_of(instructions_of(norm.loop, Kind::load), [&](int load) { return needed[load]; });
}

/// How much longer the norm takes alone than joining sums and then applying them would.
double saving(const NormFusion& fusion, const Step& step) {
  const double applying = 1.2 * cost_of(step.fused).bytes / fusion.chip.bytes_per_second * 1e6;
  return modelled_microseconds(fusion, step) - 3 * launch_microseconds - applying;
}

}  // namespace

void hand_over_group_moments(const NormFusion& fusion) {
  // Each copy of a statistic is a store of the joining loop.
  constexpr int most_copies = 32;
  Schedule& schedule = fusion.schedule;
  const Dataflow flow(schedule);
  const ReservedSteps reserved(fusion);
  for (int i = 0; i < std::ssize(schedule.steps); ++i) {
    Step& step = schedule.steps[i];
    const std::optional<GroupNorm> norm = step.op ? std::nullopt : as_group_norm(step.fused);
    const std::optional<View> x = norm ? input_of(*norm) : std::nullopt;
    const double saved = x ? saving(fusion, step) : 0;
    if (saved <= 0 || reserved.contains(i)) continue;
    for (const int writer : flow.writers(x->buffer)) {
      Step producer = schedule.steps[writer];
      const std::optional<int> store = store_of(producer, *x);
      if (!store || producer.extras || reserved.contains(writer)) continue;
      const std::vector<Store> statistics = place_statistics(*norm, schedule);
      if (need_loads(*norm, statistics) || statistics.at(0).view.shape[2].sample() > most_copies) break;
      producer.extras = std::make_shared<const EpilogueExtras>(
          EpilogueExtras{.group_moments = GroupMoments{*store, *norm, statistics}});
      if (!runs_within(fusion, producer, modelled_microseconds(fusion, schedule.steps[writer]) + saved))
        break;
      schedule.steps[writer] = std::move(producer);
      step.fused = applying_loop(*norm, statistics);
      break;
    }
  }
}

}  // namespace ingot::gpu
