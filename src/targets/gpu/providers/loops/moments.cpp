// GroupNorm and InstanceNorm of channels-last tensors. A row is then a few channels of every pixel, so the
// row kernels would read a sliver of each cache line, three times over. This takes three launches instead:
// kernels/loops/moments.cuh reads the tensor once, a small loop joins its parts into each row's statistics,
// and an elementwise loop applies those.
#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "base/check.h"
#include "schedule/instruction_builder.h"
#include "targets/gpu/codegen/loop_source.h"
#include "targets/gpu/providers/loops/families.h"

namespace ingot::gpu {
namespace {

using Kind = Instruction::Kind;

constexpr int threads = 256;
constexpr int vector_channels = 8;

/// A loop whose only reductions are the sum of `value`, and that of its squared distances from the mean.
struct Norm {
  /// The loop, over [images, groups, pixels, channels of a group].
  Fused loop;
  int value = 0;
  int sum = 0;
  int squares = 0;

  const Dim& pixels() const { return loop.shape[2]; }
  std::int64_t group_size() const { return loop.shape[3].sample(); }
};

void insert_unit_axis(Fused& loop, int axis) {
  loop.shape.insert(loop.shape.begin() + axis, 1);
  for (View* view : loop.views()) {
    view->shape = loop.shape;
    view->strides.insert(view->strides.begin() + axis, 0);
  }
}

/// Whether the instruction gives the number of points in a row.
bool counts_row(const Fused& loop, int number) {
  const Instruction& instruction = loop.instructions[number];
  const Dim length = loop.shape[2] * loop.shape[3];
  if (instruction.kind == Kind::cast) return counts_row(loop, instruction.operands[0]);
  if (instruction.kind == Kind::literal) {
    return length.is_constant() &&
           static_cast<float>(instruction.value.to_doubles()[0]) == static_cast<float>(length.sample());
  }
  return instruction.kind == Kind::position && instruction.view.offset == length &&
         fastest_axis(instruction.view) < 0;
}

bool has_moments(Norm& norm) {
  const std::vector<std::vector<int>> passes = passes_of(norm.loop);
  if (passes.size() != 2 || passes[0].size() != 1 || passes[1].size() != 1) return false;
  const std::vector<Instruction>& code = norm.loop.instructions;
  norm.sum = passes[0][0];
  norm.squares = passes[1][0];
  norm.value = code[norm.sum].operands[0];
  const auto is_sum = [&](int i) { return code[i].combine == Combine::sum && code[i].dtype == DType::f32; };
  const auto is = [&](int i, Fn fn, int first) {
    return code[i].kind == Kind::map && code[i].fn == fn && code[i].operands[0] == first;
  };
  const int square = code[norm.squares].operands[0];
  if (!is_sum(norm.sum) || !is_sum(norm.squares) || code[square].operands.size() != 2) return false;
  const int deviation = code[square].operands[1];
  if (!is(square, Fn::mul, deviation) || !is(deviation, Fn::sub, norm.value)) return false;
  const int mean = code[deviation].operands[1];
  return is(mean, Fn::div, norm.sum) && counts_row(norm.loop, code[mean].operands[1]);
}

std::optional<Norm> as_norm(const Fused& loop) {
  const int kept_rank = static_cast<int>(loop.shape.size()) - loop.reduced_rank;
  if (kept_rank < 1 || kept_rank > 2 || loop.reduced_rank > 2 ||
      std::ranges::any_of(loop.stores, &Store::per_row))
    return std::nullopt;
  Norm norm = {loop};
  if (kept_rank == 1) insert_unit_axis(norm.loop, 0);
  if (loop.reduced_rank == 1) insert_unit_axis(norm.loop, 3);
  const Shape& shape = norm.loop.shape;
  const View& stored = norm.loop.stores[0].view;
  const bool is_channels_last = shape[1].is_constant() && shape[3].is_constant() &&
                                (shape[3] == 1 || stored.strides[3] == 1) && stored.strides[1] == shape[3];
  return is_channels_last && has_moments(norm) ? std::optional(std::move(norm)) : std::nullopt;
}

/// Over [images, channels, pixels], where the views allow so few axes.
Fused channel_sums(const Norm& norm) {
  Fused loop = norm.loop;
  loop.stores = {{.value = norm.sum, .view = loop.stores[0].view}};
  permute_axes(loop, {0, 1, 3, 2});
  loop.reduced_rank = 1;
  drop_unused(loop);
  loop.stores.clear();
  loop.reduced_rank = merge_axes(loop.shape, loop.views(), {3, 1})[1];
  return loop;
}

struct MomentsPlan {
  Fused loop;
  Tiling tiling;
  int teams = 1;
  int parts = 1;
  int unroll = 1;

  int team() const { return threads / teams; }
  Dim blocks() const { return ceil_div(tiling.rows(), teams); }
};

MomentsPlan plan_moments(const Norm& norm, const Chip& chip) {
  MomentsPlan plan = {channel_sums(norm)};
  Tile tile{std::vector<int>(plan.loop.shape.size(), 1)};
  tile.extents.end()[-2] = power_of_two_in(plan.loop.shape.end()[-2], vector_channels);
  plan.tiling = plain_tiling(plan.loop, tile);
  plan.teams = power_of_two_in(plan.tiling.rows(), 16);
  if (plan.teams < 8 && plan.tiling.rows().sample() > 8) plan.teams = 8;
  // Enough blocks to fill the chip with loads, unless that leaves a thread only a few.
  constexpr std::int64_t blocks_per_sm = 3;
  constexpr std::int64_t most_unrolled = 8;
  const std::int64_t rounds = divide_up(norm.pixels().sample(), plan.team());
  plan.parts = static_cast<int>(std::clamp<std::int64_t>(blocks_per_sm * chip.sms / plan.blocks().sample(), 1,
                                                         divide_up(rounds, most_unrolled)));
  const double loads = cost_of(plan.loop).bytes / static_cast<double>(product(plan.loop.shape).sample());
  plan.unroll = loads < 3 ? most_unrolled : most_unrolled / 2;
  return plan;
}

Kernel moments_kernel(const MomentsPlan& plan, const Schedule& schedule, const View& partials) {
  guard_growth(plan.tiling.chunks(), harmless_rounds * plan.team() * plan.parts);
  KernelWriter writer(schedule);
  const int width = plan.tiling.tile.points();
  const std::string settings = text(
      "  static constexpr int threads = {}, team = {}, unroll = {}, parts = {}, width = {};\n{}", threads,
      plan.team(), plan.unroll, plan.parts, width, accessor("partials", writer.pointer(partials)));
  const std::string body = "#include \"kernels/loops/moments.cuh\"\n" +
                           loop_source(writer, plan.loop, plan.tiling, settings) +
                           entry_point(threads, "run_moments<Loop>");
  Kernel kernel = writer.finish("moments", body);
  kernel.shared_bytes = (2 * threads * width + plan.team()) * static_cast<int>(sizeof(float));
  return with_grid(std::move(kernel), threads, plan.blocks(), plan.parts);
}

/// The values of a whole row that follow from its sums, and that its points read.
std::vector<int> statistics_of(const Norm& norm) {
  const std::vector<Instruction>& code = norm.loop.instructions;
  std::vector<bool> follows;
  for (const Instruction& instruction : code) {
    follows.push_back(instruction.kind == Kind::reduce ||
                      std::ranges::any_of(reads_of(instruction), [&](int read) { return follows[read]; }));
  }
  std::vector<bool> is_read(code.size());
  for (const Store& store : norm.loop.stores) is_read[store.value] = true;
  std::vector<int> statistics;
  for (int number = static_cast<int>(code.size()) - 1; number >= 0; --number) {
    if (!is_read[number]) continue;
    if (code[number].per_row && follows[number]) {
      statistics.push_back(number);
    } else {
      for (const int read : reads_of(code[number])) is_read[read] = true;
    }
  }
  return statistics;
}

/// Computes the norm's values for whole rows from the `partials` of [3, images, groups, parts of a group]. It
/// runs over [images, groups, copies, parts of a group], and has no stores yet. Gives each old instruction's
/// new number.
std::pair<Fused, std::vector<int>> joining_loop(const Norm& norm, const View& partials, std::int64_t copies) {
  const Shape& shape = norm.loop.shape;
  Fused loop = {.shape = {shape[0], shape[1], copies, partials.shape[3]}, .reduced_rank = 1};
  InstructionBuilder code(loop);
  const auto load = [&](int array) {
    const View view = {partials.buffer,
                       DType::f32,
                       loop.shape,
                       {partials.strides[1], partials.strides[2], 0, 1},
                       partials.strides[0] * array};
    return code.append({.kind = Kind::load, .dtype = DType::f32, .view = view});
  };
  const auto total = [&](int value) { return code.append({.kind = Kind::reduce, .operands = {value}}); };
  const int counts = load(0);
  const int sums = load(1);
  const int sum = total(sums);
  const int mean = code.map(Fn::div, {sum, total(counts)});
  const int own_mean = code.map(Fn::div, {sums, code.map(Fn::max, {counts, code.literal(DType::f32, 1)})});
  const int distance = code.map(Fn::sub, {own_mean, mean});
  const int between = code.map(Fn::mul, {code.map(Fn::mul, {counts, distance}), distance});
  const int squares = total(code.map(Fn::add, {load(2), between}));

  std::vector<int> numbers;
  for (Instruction instruction : norm.loop.instructions) {
    if (!instruction.per_row || instruction.kind == Kind::reduce) {
      numbers.push_back(std::ssize(numbers) == norm.sum ? sum : squares);
      continue;
    }
    for (int& operand : instruction.operands) operand = numbers[operand];
    if (instruction.index >= 0) instruction.index = numbers[instruction.index];
    if (instruction.guard >= 0) instruction.guard = numbers[instruction.guard];
    instruction.view.shape = loop.shape;
    numbers.push_back(code.append(std::move(instruction)));
  }
  return {std::move(loop), std::move(numbers)};
}

std::vector<Launch> build(const Norm& norm, const MomentsPlan& plan, Schedule& schedule, const Chip& chip) {
  const Shape& shape = norm.loop.shape;
  const std::int64_t group_size = norm.group_size();
  const View partials = schedule.add_scratch({DType::f32, {3, shape[0], shape[1], group_size * plan.parts}},
                                             row_major_order(4));
  // A vector that may straddle groups needs the statistics spelt out for each channel.
  const bool has_aligned_groups = group_size % vector_channels == 0 || vector_channels % group_size == 0;
  const std::int64_t copies = has_aligned_groups ? 1 : group_size;
  auto [joining, numbers] = joining_loop(norm, partials, copies);
  Fused applying = norm.loop;
  for (const int number : statistics_of(norm)) {
    const DType type = applying.instructions[number].dtype;
    const View stored = schedule.add_scratch({type, {shape[0], shape[1], copies, 1}}, row_major_order(4));
    joining.stores.push_back(
        {numbers[number], apply_view(stored, op::Broadcast{joining.shape}).value(), true});
    const View spread = apply_view(transposed(stored, std::vector{0, 1, 3, 2}), op::Broadcast{shape}).value();
    applying.instructions[number] = {.kind = Kind::load, .dtype = type, .view = spread};
  }
  applying.reduced_rank = 0;
  std::vector<Launch> launches = {moments_kernel(plan, schedule, partials)};
  for (Fused* loop : {&joining, &applying}) {
    canonicalize(*loop);
    for (Launch& launch : loop_launches(*loop, schedule, chip)) launches.push_back(std::move(launch));
  }
  return launches;
}

}  // namespace

std::optional<Candidate> moments_candidate(const Fused& loop, Schedule& schedule, const Chip& chip) {
  std::optional<Norm> norm = as_norm(loop);
  if (!norm || norm->pixels() == 1 || channel_sums(*norm).shape.size() < 2) return std::nullopt;
  MomentsPlan plan = plan_moments(*norm, chip);
  const double bytes = cost_of(loop).bytes + cost_of(plan.loop).bytes;
  // The parts of a row are read for each copy of its statistics, at worst.
  const auto joined = static_cast<double>((plan.tiling.rows() * plan.tiling.tile.points()).sample() *
                                          plan.parts * norm->group_size());
  constexpr double joined_per_microsecond = 2e6;
  return Candidate{.name = "moments",
                   .microseconds = 3.5 * launch_microseconds + 1.2 * bytes / chip.bytes_per_second * 1e6 +
                                   joined / joined_per_microsecond,
                   .build = [norm = *std::move(norm), plan = std::move(plan), &schedule, &chip] {
                     return build(norm, plan, schedule, chip);
                   }};
}

}  // namespace ingot::gpu
