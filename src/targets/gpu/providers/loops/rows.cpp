// Chooses how the threads share the rows of a loop with reductions. It lists team sizes, holds a row in
// registers where it fits so that it is read once, splits a few huge rows over blocks to fill the SMs, and
// offers the three plans that a cost model likes best.
#include <algorithm>
#include <bit>
#include <cmath>

#include "base/check.h"
#include "targets/gpu/codegen/loop_source.h"
#include "targets/gpu/providers/loops/families.h"

namespace ingot::gpu {
namespace {

/// The settings of kernels/loops/rows.cuh.
struct RowPlan {
  Tiling tiling;
  bool team_is_adjacent = true;
  int team = 1;
  int teams = 1;
  int unroll = 1;
  bool held = false;
  int parts = 1;
  double microseconds = 0;

  int threads() const { return team * teams; }
  Dim blocks() const { return ceil_div(tiling.rows(), teams); }
  std::string name() const {
    return text("{} {}x{}x{} by {}{}{}", team_is_adjacent ? "rows" : "columns", team, unroll,
                tiling.tile.points(), teams, held ? " held" : "",
                parts > 1 ? text(" in {} parts", parts) : "");
  }
};

int rows_in_tile(const Fused& loop, const Tile& tile) {
  return tile.points() / tile.step(static_cast<int>(loop.shape.size()) - loop.reduced_rank - 1);
}

std::int64_t planned_chunks(const Tiling& tiling) { return planned_length(tiling.chunks(), 32); }

bool stores_points(const Fused& loop) {
  return std::ranges::any_of(loop.stores, [](const Store& store) { return !store.per_row; });
}

/// The view with the most traffic, whose layout the threads follow.
const View& leading_view(const Fused& loop) {
  const auto bytes = [](const View& view) { return distinct_elements(view).sample() * size_of(view.dtype); };
  const View* leading = &loop.stores[0].view;
  for (const Instruction& instruction : loop.instructions) {
    if (instruction.kind == Instruction::Kind::load && bytes(instruction.view) > bytes(*leading)) {
      leading = &instruction.view;
    }
  }
  for (const Store& store : loop.stores) {
    if (bytes(store.view) > bytes(*leading)) leading = &store.view;
  }
  return *leading;
}

class RowPlanner {
 public:
  RowPlanner(const Fused& loop, const Chip& chip)
      : loop_(loop),
        chip_(chip),
        cost_(cost_of(loop)),
        leading_(leading_view(loop)),
        passes_(static_cast<int>(passes_of(loop).size())),
        walks_(passes_ + (stores_points(loop) ? 1 : 0)) {}

  /// The quickest first.
  std::vector<RowPlan> plans() {
    const int axis = fastest_axis(leading_);
    const int last = leading_.rank() - 1;
    const int widest = std::min(16 / static_cast<int>(size_of(leading_.dtype)), 8);
    if (axis < 0 || axis > last - loop_.reduced_rank) {
      add_adjacent_teams(tiling(last, widest));
    } else {
      for (const int width : {widest, std::max(widest / 4, 1)}) add_strided_teams(tiling(axis, width));
    }
    std::ranges::stable_sort(plans_, {}, &RowPlan::microseconds);
    return std::move(plans_);
  }

 private:
  /// The registers that a thread may fill with a row.
  static constexpr int row_registers = 112;
  static constexpr int other_registers = 24;
  static constexpr int sm_registers = 65536;

  Tiling tiling(int axis, int width) const {
    Tile tile{std::vector<int>(loop_.shape.size(), 1)};
    tile.extents[axis] = power_of_two_in(loop_.shape[axis], width);
    // A short last axis, such as that of a rotation's pairs, runs on into the reduced axis before it.
    const int first_reduced = leading_.rank() - loop_.reduced_rank;
    if (axis > first_reduced && loop_.shape[axis] == tile.extents[axis] &&
        leading_.strides[axis - 1] == loop_.shape[axis])
      tile.extents[axis - 1] = power_of_two_in(loop_.shape[axis - 1], width / tile.extents[axis]);
    return plain_tiling(loop_, tile, axis);
  }

  void add_adjacent_teams(const Tiling& tiling) {
    const std::int64_t chunks = planned_chunks(tiling);
    for (const int unroll : {1, 2, 3, 4, 6, 8, 16}) {
      const std::int64_t least = std::min<std::int64_t>(divide_up(chunks, unroll), unroll == 1 ? 1024 : 512);
      const auto team = static_cast<int>(least <= chip_.wave_size ? std::bit_ceil<std::uint64_t>(least)
                                                                  : round_up(least, chip_.wave_size));
      // Small blocks spread a few rows over the whole chip.
      const bool is_small = tiling.rows().sample() * team < std::int64_t{128} * chip_.sms;
      const int teams = std::max((is_small ? chip_.wave_size : 128) / team, 1);
      add({.tiling = tiling, .team = team, .teams = teams});
    }
  }

  void add_strided_teams(const Tiling& tiling) {
    for (const int teams : {2, 8, 32, 128}) {
      for (const int threads : {128, 256, 512}) {
        if (threads / teams > 2 * planned_chunks(tiling)) continue;
        add({.tiling = tiling, .team_is_adjacent = false, .team = threads / teams, .teams = teams});
      }
    }
  }

  int registers_per_chunk(const RowPlan& plan) const {
    int bytes = 0;
    for (const Instruction& instruction : loop_.instructions) {
      if (instruction.kind != Instruction::Kind::load || instruction.per_row) continue;
      bytes += std::max(plan.tiling.tile.points() * static_cast<int>(size_of(instruction.dtype)), 4);
    }
    // Values that a later pass uses again stay as floats.
    return std::max(bytes / 4, 1) + (plan.held && walks_ > 1 ? plan.tiling.tile.points() : 0);
  }

  /// Completes a plan whose threads are settled, in each way that suits it.
  void add(RowPlan plan) {
    const Dim chunks = plan.tiling.chunks();
    const std::int64_t each = divide_up(planned_chunks(plan.tiling), plan.team);
    plan.held = chunks.is_constant() && each <= 16;
    const int registers = std::min(row_registers, sm_registers / plan.threads() - other_registers);
    if (plan.held && each * registers_per_chunk(plan) > registers) plan.held = false;
    const int streamed_unroll = std::clamp(32 / registers_per_chunk(plan), 1, 8);
    plan.unroll = static_cast<int>(plan.held ? each : std::min<std::int64_t>(each, streamed_unroll));
    add_estimated(plan);

    const std::int64_t filling = std::int64_t{1024} * chip_.sms / plan.threads() / plan.blocks().sample();
    plan.parts = static_cast<int>(std::min(filling, each / plan.unroll));
    if (plan.parts > 1 && !plan.held) add_estimated(plan);
  }

  void add_estimated(RowPlan plan) {
    if (std::ranges::any_of(plans_, [&](const RowPlan& other) { return other.name() == plan.name(); }))
      return;
    plan.microseconds = estimate(plan);
    plans_.push_back(std::move(plan));
  }

  /// How many of a row's points lie side by side, if that is only a part of the row.
  double adjacent_points() const {
    const int last = leading_.rank() - 1;
    const bool has_gaps = loop_.reduced_rank > 1 && leading_.strides[last - 1] != loop_.shape[last];
    return has_gaps ? static_cast<double>(loop_.shape[last].sample()) : HUGE_VAL;
  }

  /// The slowest of three limits, plus a share of the others: a thread's own latency, memory, and issue.
  double estimate(const RowPlan& plan) const {
    constexpr double load_microseconds = 0.6;
    constexpr double cycle_microseconds = 0.0006;
    const int points = plan.tiling.tile.points();
    const auto blocks = static_cast<double>(plan.blocks().sample() * plan.parts);
    const std::int64_t each = divide_up(planned_chunks(plan.tiling), std::int64_t{plan.team} * plan.parts);
    const double levels = passes_ * std::log2(plan.team);
    const double instructions = 40 + static_cast<double>(each * points) * cost_.instructions_per_point +
                                2 * levels * rows_in_tile(loop_, plan.tiling.tile);

    const int registers = other_registers + plan.unroll * registers_per_chunk(plan);
    const int resident = std::clamp(sm_registers / std::max(registers, 32) / plan.threads(), 1, 32);
    const auto loads = static_cast<double>(plan.held ? 1 : divide_up(each, plan.unroll) * walks_);
    const double latency =
        std::max(blocks / (resident * chip_.sms), 1.0) *
        (loads * load_microseconds + (2 * instructions + 30 * levels) * cycle_microseconds);

    const double run = points * (plan.team_is_adjacent ? plan.team : plan.teams);
    const double run_bytes = static_cast<double>(size_of(leading_.dtype)) *
                             (plan.team_is_adjacent ? std::min(run, adjacent_points()) : run);
    const double busy = std::min(blocks / chip_.sms, 1.0);
    const double efficiency = std::sqrt(std::min(run_bytes / 128, 1.0)) * std::min(2 * busy, 1.0);
    // A walk finds its row in the cache, unless a launch has gone over a large tensor since the last.
    constexpr double cached_bytes = 64e6;
    const double again = plan.held ? 0 : plan.parts > 1 && cost_.bytes > cached_bytes ? 0.5 : 0.25;
    const double memory =
        cost_.bytes * (1 + again * (walks_ - 1)) / (chip_.bytes_per_second * efficiency) * 1e6;
    const double issue =
        blocks * plan.threads() * instructions / (128 * busy * chip_.sms) * cycle_microseconds;

    const double slowest = std::max({latency, memory, issue});
    // Between launches, each member reads its share of the parts' totals one after another.
    const double handover =
        launch_microseconds + static_cast<double>(divide_up(plan.parts, plan.team)) * load_microseconds / 2;
    return launch_microseconds + (plan.parts > 1 ? passes_ * handover : 0) + slowest +
           0.2 * (latency + memory + issue - slowest);
  }

  const Fused& loop_;
  const Chip& chip_;
  LoopCost cost_;
  const View& leading_;
  int passes_;
  /// How often a thread goes through its chunks.
  int walks_;
  std::vector<RowPlan> plans_;
};

int shared_bytes_for(const Fused& loop, const RowPlan& plan, const Chip& chip) {
  const int gap = plan.team_is_adjacent ? 1 : plan.teams;
  const int waves = plan.team / std::clamp(chip.wave_size / gap, 1, plan.team);
  return waves == 1 ? 0 : 2 * rows_in_tile(loop, plan.tiling.tile) * waves * plan.teams * 8;
}

std::vector<Launch> build(const Fused& loop, Schedule& schedule, const Chip& chip, const RowPlan& plan) {
  const std::vector<std::vector<int>> passes = passes_of(loop);
  guard_growth(plan.tiling.chunks(), harmless_rounds * plan.team * plan.unroll * plan.parts);
  KernelWriter writer(schedule);
  std::string stage = "0";
  std::string partials = "static_cast<u64*>(nullptr)";
  if (plan.parts > 1) {
    std::int64_t reductions = 0;
    for (const std::vector<int>& pass : passes) reductions += std::ssize(pass);
    const Dim slots = plan.tiling.rows() * (reductions * rows_in_tile(loop, plan.tiling.tile) * plan.parts);
    guard_growth(slots, harmless_totals);
    stage = writer.argument(Dim(0));
    partials = writer.pointer(schedule.add_scratch({DType::u64, {slots}}, {0}));
  }
  const std::string settings =
      text(R"(  static constexpr int threads = {}, team = {}, unroll = {}, parts = {};
  static constexpr bool team_is_adjacent = {}, held = {};
{}{})",
           plan.threads(), plan.team, plan.unroll, plan.parts, plan.team_is_adjacent, plan.held,
           accessor("stage", stage), accessor("partials", partials));
  const std::string body = "#include \"kernels/loops/rows.cuh\"\n" +
                           loop_source(writer, loop, plan.tiling, settings) +
                           entry_point(plan.threads(), "run_rows<Loop>");
  Kernel kernel = writer.finish("rows", body);
  kernel.shared_bytes = shared_bytes_for(loop, plan, chip);
  if (plan.parts == 1) return {with_grid(std::move(kernel), plan.threads(), plan.blocks())};

  std::vector<Launch> launches;
  for (std::int64_t pass = 0; pass <= std::ssize(passes); ++pass) {
    kernel.sizes[0] = [pass](Bindings) { return pass; };
    const bool walks = pass < std::ssize(passes) || stores_points(loop);
    launches.emplace_back(with_grid(kernel, plan.threads(), plan.blocks(), walks ? plan.parts : 1));
  }
  return launches;
}

}  // namespace

std::vector<Candidate> row_candidates(const Fused& loop, Schedule& schedule, const Chip& chip) {
  constexpr std::size_t most_candidates = 3;
  std::vector<Candidate> candidates;
  for (const RowPlan& plan : RowPlanner(loop, chip).plans()) {
    if (candidates.size() == most_candidates) break;
    if (!candidates.empty() && plan.microseconds > 3 * candidates[0].microseconds) break;
    if (shared_bytes_for(loop, plan, chip) > chip.shared_bytes_per_block) continue;
    candidates.push_back(
        {.name = plan.name(), .microseconds = plan.microseconds, .build = [&loop, &schedule, &chip, plan] {
           return build(loop, schedule, chip, plan);
         }});
  }
  if (std::optional<Candidate> moments = moments_candidate(loop, schedule, chip)) {
    candidates.push_back(*std::move(moments));
    std::ranges::stable_sort(candidates, {}, &Candidate::microseconds);
  }
  return candidates;
}

}  // namespace ingot::gpu
