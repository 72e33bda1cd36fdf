// Offers kernels/hopper_cluster_norm.cuh, in the two shapes that a cost model likes best. A narrow slab and a
// large cluster fill the chip. A wide slab wastes less of the sectors at its edges.
#include "targets/cuda/hopper/cluster_norm.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <memory>
#include <numeric>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "base/check.h"
#include "targets/gpu/codegen/loop_source.h"
#include "targets/gpu/codegen/tile_code.h"
#include "targets/gpu/providers/loops/families.h"
#include "targets/gpu/providers/loops/moments.h"

namespace ingot::cuda {
namespace {

constexpr int width = 8;
constexpr int most_threads = 512;
/// What a thread may fill with its pixels: 80 of its 128 registers.
constexpr int most_held_bytes = 320;

struct Problem {
  /// Over [images, channels, pixels], or without the first.
  Fused loop;
  int group_size = 1;
  /// The loads that differ between pixels, and the bytes of one point of them all.
  std::vector<int> held;
  int held_bytes = 0;

  std::int64_t channels() const { return loop.shape.end()[-2].sample(); }
  std::int64_t pixels() const { return loop.shape.back().sample(); }
  Dim all_channels() const { return product(std::span(loop.shape).first(loop.shape.size() - 1)); }
};

std::optional<Problem> problem_of(const Fused& loop) {
  const std::optional<GroupNorm> norm = gpu::as_group_norm(loop);
  if (!norm || !norm->pixels().is_constant()) return std::nullopt;
  Problem problem = {norm->loop, static_cast<int>(norm->group_size())};
  const Dim channels = norm->loop.shape[1] * norm->loop.shape[3];
  Fused& by_channel = problem.loop;
  permute_axes(by_channel, {0, 1, 3, 2});
  by_channel.reduced_rank = 1;
  if (merge_axes(by_channel.shape, by_channel.views(), {1, 2, 1})[1] != 1 || channels.sample() % width != 0)
    return std::nullopt;
  for (const int load : gpu::instructions_of(by_channel, Instruction::Kind::load)) {
    const View& view = by_channel.instructions[load].view;
    if (!reads_of(by_channel.instructions[load]).empty()) return std::nullopt;
    if (view.strides.back() == 0) continue;
    const auto bytes = static_cast<int>(size_of(view.dtype));
    if ((bytes != 2 && bytes != 4) || vector_width(view, view.rank() - 2, width) * bytes != 16)
      return std::nullopt;
    problem.held.push_back(load);
    problem.held_bytes += bytes;
  }
  return problem.held.empty() ? std::nullopt : std::optional(std::move(problem));
}

struct Plan {
  int vectors = 1;
  int parts = 1;
  int team = 1;
  int unroll = 1;
  double microseconds = 0;

  int threads() const { return static_cast<int>(round_up(vectors * team, 32)); }
  Dim blocks(const Problem& problem) const {
    return floor_div(problem.all_channels(), width * vectors) * parts;
  }
};

double estimate(const Plan& plan, const Problem& problem, const gpu::Chip& chip) {
  constexpr double clocks_per_microsecond = 1700;
  constexpr double bytes_per_clock = 50;
  constexpr std::int64_t sector = 32;
  const std::int64_t slab_bytes = std::int64_t{width} * plan.vectors * problem.held_bytes;
  const auto moved = static_cast<double>(slab_bytes % sector == 0 ? slab_bytes : slab_bytes + sector / 2);
  // A slab that is part of a cache line costs more than its bytes.
  const double memory = plan.team * plan.unroll * 2 * (moved + 24) / bytes_per_clock;
  const double issue =
      plan.threads() * (plan.unroll * width * gpu::cost_of(problem.loop).instructions_per_point + 250) / 128;
  // A cluster lies within a GPC, and those have SMs left over. Short threads let two blocks share an SM.
  const int at_once = plan.parts <= 2 || plan.unroll <= 4 ? chip.sms : chip.sms * 9 / 10;
  const double rounds = std::ceil(static_cast<double>(plan.blocks(problem).sample()) / at_once);
  return gpu::launch_microseconds +
         (rounds * (0.8 * memory + issue) + (plan.parts > 1 ? 1300 : 600)) / clocks_per_microsecond;
}

std::vector<Plan> plans_for(const Problem& problem, const gpu::Chip& chip) {
  constexpr int most_vectors = 32;
  const int fewest_vectors = std::lcm(problem.group_size, width) / width;
  std::vector<Plan> plans;
  for (int vectors = fewest_vectors; vectors <= most_vectors; vectors *= 2) {
    if (problem.channels() % (width * vectors) != 0) break;
    for (const int parts : {1, 2, 3, 4, 6, 8}) {
      const std::int64_t pixels = divide_up(problem.pixels(), parts);
      const std::int64_t unroll = divide_up(pixels, most_threads / vectors);
      if (unroll * width * problem.held_bytes > most_held_bytes) continue;
      Plan plan = {vectors, parts, static_cast<int>(divide_up(pixels, unroll)), static_cast<int>(unroll)};
      // Over several rounds, a block's loads would wait for the last one's stores.
      if (plan.blocks(problem).sample() > 2 * chip.sms) continue;
      plan.microseconds = estimate(plan, problem, chip);
      plans.push_back(plan);
    }
  }
  std::ranges::stable_sort(plans, {}, &Plan::microseconds);
  return plans;
}

gpu::Kernel write_kernel(const Problem& problem, const Plan& plan, const Schedule& schedule) {
  gpu::KernelWriter writer(schedule);
  const int run = std::gcd(problem.group_size, width);
  std::string pins;
  for (const int load : problem.held)
    pins += text("    for (auto& vector : inputs.{}.vectors) pin(vector.words);\n", gpu::variable(load));
  const std::string settings =
      text(R"(  static constexpr int threads = {}, vectors = {}, team = {}, unroll = {}, parts = {};
  static constexpr int group_size = {}, run = {};
  // The compiler would rather keep the floats, in twice as many registers.
  static INGOT_DEVICE void keep_packed(auto& inputs) {{
{}  }}
)",
           plan.threads(), plan.vectors, plan.team, plan.unroll, plan.parts, problem.group_size, run,
           plan.unroll > 4 ? pins : "");
  gpu::Tile tile{std::vector<int>(problem.loop.shape.size(), 1)};
  tile.extents.end()[-2] = width;
  const std::string loop =
      gpu::loop_source(writer, problem.loop, gpu::plain_tiling(problem.loop, tile), settings);
  gpu::Kernel kernel = writer.finish("hopper_cluster_norm", text(R"(#include "kernels/hopper_cluster_norm.cuh"
{}
INGOT_KERNEL({}, 1) {{ ClusterNorm<Loop>(args).run(); }}
)",
                                                                 loop, plan.threads()));
  const int channels = width * plan.vectors;
  kernel.shared_bytes =
      16 + 4 * (2 * channels / problem.group_size * plan.parts + channels / run * plan.team);
  kernel.cluster = plan.parts;
  return gpu::with_grid(std::move(kernel), plan.threads(), plan.blocks(problem));
}

}  // namespace

std::vector<gpu::Candidate> cluster_norm_candidates(const gpu::StepRequest& request) {
  constexpr std::size_t most_candidates = 2;
  std::optional<Problem> found = problem_of(request.step.fused);
  if (!found) return {};
  const auto problem = std::make_shared<const Problem>(*std::move(found));
  std::vector<gpu::Candidate> candidates;
  for (const Plan& plan : plans_for(*problem, request.chip)) {
    if (candidates.size() == most_candidates) break;
    candidates.push_back({text("hopper slabs of {} in {} parts", width * plan.vectors, plan.parts),
                          KernelFamily::native, plan.microseconds,
                          [problem, plan, &schedule = request.schedule] {
                            return std::vector<gpu::Launch>{write_kernel(*problem, plan, schedule)};
                          }});
  }
  return candidates;
}

}  // namespace ingot::cuda
