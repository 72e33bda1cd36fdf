// GroupNorm and InstanceNorm of channels-last tensors. A row is then a few channels of every pixel, so the
// row kernels would read a sliver of each cache line, three times over. This takes three launches instead:
// kernels/loops/moments.cuh reads the tensor once, a small loop joins its parts into each row's statistics,
// and an elementwise loop applies those.
#include "targets/gpu/providers/loops/moments.h"

#include <algorithm>
#include <cstdint>
#include <iterator>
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

bool has_moments(GroupNorm& norm) {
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

/// Over [images, channels, pixels], where the views allow so few axes.
Fused channel_sums(const GroupNorm& norm) {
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

MomentsPlan plan_moments(const GroupNorm& norm, const Chip& chip) {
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
std::vector<int> statistics_of(const GroupNorm& norm) {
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

/// Ends a loop over [images, groups, ...] with the norm's values for whole rows, given the instructions that
/// hold its two sums. Returns each of the norm's instructions' new number.
std::vector<int> append_statistics(Fused& loop, const GroupNorm& norm, int sum, int squares) {
  std::vector<int> numbers;
  for (Instruction instruction : norm.loop.instructions) {
    if (!instruction.per_row || instruction.kind == Kind::reduce) {
      numbers.push_back(std::ssize(numbers) == norm.sum ? sum : squares);
      continue;
    }
    renumber_reads(instruction, numbers);
    instruction.view.shape = loop.shape;
    numbers.push_back(InstructionBuilder(loop).append(std::move(instruction)));
  }
  return numbers;
}

/// Computes the statistics from the `partials` of [3, images, groups, parts of a group]. It runs over
/// [images, groups, copies, parts of a group].
Fused joining_loop(const GroupNorm& norm, const View& partials, const std::vector<Store>& statistics) {
  Fused loop = {.shape = statistics.at(0).view.shape, .reduced_rank = 1};
  loop.shape.push_back(partials.shape[3]);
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

  const std::vector<int> numbers = append_statistics(loop, norm, sum, squares);
  for (Store store : statistics) {
    store.view.shape = loop.shape;
    store.view.strides.emplace_back(0);
    loop.stores.push_back({numbers[store.value], store.view, true});
  }
  canonicalize(loop);
  return loop;
}

}  // namespace

std::optional<GroupNorm> as_group_norm(const Fused& loop) {
  const int kept_rank = static_cast<int>(loop.shape.size()) - loop.reduced_rank;
  if (kept_rank < 1 || kept_rank > 2 || loop.reduced_rank < 1 || loop.reduced_rank > 2 ||
      std::ranges::any_of(loop.stores, &Store::per_row))
    return std::nullopt;
  GroupNorm norm = {loop};
  if (kept_rank == 1) insert_unit_axis(norm.loop, 0);
  if (loop.reduced_rank == 1) insert_unit_axis(norm.loop, 3);
  const Shape& shape = norm.loop.shape;
  const View& stored = norm.loop.stores[0].view;
  const bool is_channels_last = shape[1].is_constant() && shape[3].is_constant() &&
                                (shape[3] == 1 || stored.strides[3] == 1) && stored.strides[1] == shape[3];
  const bool is_norm = is_channels_last && norm.pixels() != 1 && has_moments(norm) &&
                       channel_sums(norm).shape.size() >= 2 && !statistics_of(norm).empty();
  return is_norm ? std::optional(std::move(norm)) : std::nullopt;
}

std::vector<Store> place_statistics(const GroupNorm& norm, Schedule& schedule) {
  const Shape& shape = norm.loop.shape;
  const std::int64_t size = norm.group_size();
  // A vector that may straddle groups needs the statistics spelt out for each channel.
  const std::int64_t copies = size % vector_channels == 0 || vector_channels % size == 0 ? 1 : size;
  std::vector<Store> statistics;
  for (const int number : statistics_of(norm)) {
    const TensorType type = {norm.loop.instructions[number].dtype, {shape[0], shape[1], copies}};
    statistics.push_back({number, schedule.add_scratch(type, row_major_order(3))});
  }
  return statistics;
}

Candidate statistics_candidate(const GroupNorm& norm, const std::vector<Store>& statistics,
                               Schedule& schedule, const Chip& chip) {
  const MomentsPlan plan = plan_moments(norm, chip);
  // The parts of a row are read for each copy of its statistics, at worst.
  const auto joined = static_cast<double>((plan.tiling.rows() * plan.tiling.tile.points()).sample() *
                                          plan.parts * norm.group_size());
  constexpr double joined_per_microsecond = 2e6;
  return {.name = "moments",
          .microseconds = 2.5 * launch_microseconds +
                          1.2 * cost_of(plan.loop).bytes / chip.bytes_per_second * 1e6 +
                          joined / joined_per_microsecond,
          .build = [norm, statistics, plan, &schedule, &chip] {
            const Shape& shape = norm.loop.shape;
            const View partials = schedule.add_scratch(
                {DType::f32, {3, shape[0], shape[1], norm.group_size() * plan.parts}}, row_major_order(4));
            std::vector<Launch> launches =
                loop_launches(joining_loop(norm, partials, statistics), schedule, chip);
            launches.insert(launches.begin(), moments_kernel(plan, schedule, partials));
            return launches;
          }};
}

// The difference of squares is taken in float64, where it loses nothing.
Fused statistics_from_sums(const GroupMoments& moments) {
  const GroupNorm& norm = moments.norm;
  const View& sums = moments.sums;
  const Shape& shape = norm.loop.shape;
  const Dim runs = floor_div(sums.shape[3], shape[1]);
  Fused loop = {.shape = {shape[0], shape[1], sums.shape[2], runs}, .reduced_rank = 2};
  InstructionBuilder code(loop);
  const auto total = [&](int array) {
    const View view = {sums.buffer,
                       DType::f32,
                       loop.shape,
                       {sums.strides[1], runs, sums.strides[2], 1},
                       sums.strides[0] * array};
    const int part =
        code.cast(code.append({.kind = Kind::load, .dtype = DType::f32, .view = view}), DType::f64);
    return code.append({.kind = Kind::reduce, .dtype = DType::f64, .operands = {part}});
  };
  const int sum = total(0);
  const int mean = code.map(Fn::div, {sum, code.cast(code.size(shape[2] * shape[3]), DType::f64)});
  const int spread = code.map(Fn::sub, {total(1), code.map(Fn::mul, {sum, mean})});
  const int squares = code.cast(code.map(Fn::max, {spread, code.literal(DType::f64, 0)}), DType::f32);

  const std::vector<int> numbers = append_statistics(loop, norm, code.cast(sum, DType::f32), squares);
  for (const auto& [value, view, per_row] : moments.statistics) {
    for (std::int64_t copy = 0; copy < view.shape[2].sample(); ++copy) {
      const View place = {
          view.buffer, view.dtype, loop.shape, {view.strides[0], view.strides[1], 0, 0}, copy};
      loop.stores.push_back({numbers[value], place, true});
    }
  }
  canonicalize(loop);
  return loop;
}

Fused applying_loop(const GroupNorm& norm, const std::vector<Store>& statistics) {
  Fused loop = norm.loop;
  for (const auto& [value, view, per_row] : statistics) {
    const std::vector<Dim> strides = {view.strides[0], view.strides[1], 0, view.shape[2] == 1 ? 0 : 1};
    loop.instructions[value] = {
        .kind = Kind::load, .dtype = view.dtype, .view = {view.buffer, view.dtype, loop.shape, strides}};
  }
  loop.reduced_rank = 0;
  canonicalize(loop);
  return loop;
}

std::optional<Candidate> moments_candidate(const Fused& loop, Schedule& schedule, const Chip& chip) {
  const std::optional<GroupNorm> norm = as_group_norm(loop);
  if (!norm) return std::nullopt;
  const std::vector<Store> statistics = place_statistics(*norm, schedule);
  Candidate candidate = statistics_candidate(*norm, statistics, schedule, chip);
  candidate.microseconds += launch_microseconds + 1.2 * cost_of(loop).bytes / chip.bytes_per_second * 1e6;
  candidate.build = [find = candidate.build, applying = applying_loop(*norm, statistics), &schedule, &chip] {
    std::vector<Launch> launches = find();
    std::ranges::move(loop_launches(applying, schedule, chip), std::back_inserter(launches));
    return launches;
  };
  return candidate;
}

}  // namespace ingot::gpu
