// Offers kernels/hopper_gemm.cuh for each tiling of gemm_tiles.h, and writes its configuration, its TMA
// tensor maps and its persistent grid. Weights that need packing are packed at compile time, once for all
// the candidates.
#include "targets/cuda/hopper/gemm.h"

#include <algorithm>
#include <iterator>
#include <memory>

#include "base/check.h"
#include "schedule/epilogue_extras.h"
#include "targets/cuda/hopper/costs.h"
#include "targets/cuda/hopper/gemm_tiles.h"
#include "targets/cuda/hopper/hopper.h"
#include "targets/cuda/hopper/patches.h"
#include "targets/cuda/hopper/results.h"
#include "targets/cuda/hopper/sliced_k.h"
#include "targets/cuda/hopper/tma.h"
#include "targets/cuda/hopper/wgmma.h"
#include "targets/gpu/codegen/kernel_text.h"
#include "targets/gpu/providers/matrix/mma.h"
#include "targets/gpu/providers/norms/extras.h"

namespace ingot::cuda {
namespace {

/// Weights that are read in place come in whole groups of 4 runs. If a tile has an odd number of those, the
/// blocks of a multicast pair take turns to load all of it.
bool alternates(const GemmProblem& problem, const GemmTiling& tiling) {
  return tiling.multicast && reads_weights_in_place(problem) && tiling.n % (8 * usual_run) != 0;
}

/// The columns of a tile that one block loads.
int columns_loaded(const GemmProblem& problem, const GemmTiling& tiling) {
  return tiling.n / (tiling.multicast && !alternates(problem, tiling) ? 2 : 1);
}

bool can_load(const GemmProblem& problem, const GemmTiling& tiling, int run) {
  return !reads_weights_in_place(problem) ||
         (problem.n % (4 * run) == 0 && columns_loaded(problem, tiling) % (4 * run) == 0);
}

/// A thread that stores a byte for each column holds enough for a whole vector, if it has the registers for
/// their scales.
int run_for(const Step& step, const GemmProblem& problem, const GemmTiling& tiling, int spare_registers) {
  // Sums in float32 then fill whole sectors with each store.
  if (tiling.slices > 1) return usual_run / 2;
  constexpr int long_run = 2 * usual_run;
  constexpr int fewest_spare_registers = 24;
  const auto stores_bytes = [&](const Store& store) {
    return size_of(store.view.dtype) <= (step.fused.is_paired ? 2 : 1);
  };
  const bool fits = problem.n % long_run == 0 && tiling.n % (4 * long_run) == 0 &&
                    spare_registers >= fewest_spare_registers && can_load(problem, tiling, long_run);
  return fits && !(step.extras && step.extras->takes_results()) &&
                 std::ranges::all_of(step.fused.stores, stores_bytes)
             ? long_run
             : usual_run;
}

/// The members of a StreamK.
std::string stream_k_text(gpu::KernelWriter& writer, const gpu::StepRequest& request,
                          const GemmTiling& tiling, const Dim& tiles) {
  if (tiling.sharers == 0) return "{}";
  const auto of_last_wave = [&](std::int64_t LastWave::* member) {
    return writer.argument([=, chip = request.chip](Bindings bindings) {
      return LastWave(tiling, tiles.evaluate(bindings), chip).*member;
    });
  };
  const std::string shared_tiles = of_last_wave(&LastWave::tiles);
  const std::string workers = of_last_wave(&LastWave::workers);
  const std::int64_t blocks = request.chip.sms;
  const gpu::SplitBuffers buffers =
      gpu::add_split_buffers(request.schedule, writer, DType::f32, 2 * blocks * tiling.m * tiling.n,
                             blocks * 4 * tiling.warpgroups, -1);
  return text("{{int({}), int({}), {}, {}}}", shared_tiles, workers, buffers.partials, buffers.counters);
}

/// A member of the Config, if there are any.
std::string block_scales_text(gpu::KernelWriter& writer, const GemmProblem& problem) {
  if (!problem.block_scales) return "";
  const BlockScales& scales = *problem.block_scales;
  const std::vector<std::string> members = {writer.pointer(scales.of_rows), writer.narrow_argument(problem.m),
                                            writer.pointer(scales.of_weights),
                                            writer.divisor(scales.group_columns)};
  return text(
      "  static INGOT_DEVICE BlockScales<{}> block_scales(const Arguments& args) {{ return {{{}}}; }}\n",
      gpu::storage_type(scales.of_weights.dtype), join(members));
}

gpu::Kernel write_kernel(const gpu::StepRequest& request, const GemmProblem& problem,
                         const PackedWeights& packed, const GemmTiling& tiling) {
  gpu::KernelWriter writer(request.schedule);
  const int stages = tiling.stages(problem, request.chip);
  // One slab's sums, and both parts of its inputs or its scales.
  const int slab_registers = tiling.tf32x3          ? tiling.n / 2 + problem.row_bytes / 4
                             : problem.block_scales ? tiling.n / 2 + 8
                                                    : 0;
  const RegisterPlan registers =
      tiling.tf32x3
          ? plan_splitting_registers(tiling.consumers(), tiling.blocks)
          : plan_registers(tiling.consumers(), tiling.blocks,
                           tiling.accumulators_per_thread() * 5 / 4 + slab_registers + working_registers);
  const int spare_registers = std::max(
      registers.available - tiling.accumulators_per_thread() - slab_registers - working_registers, 0);
  const int run = run_for(request.step, problem, tiling, spare_registers);
  const std::string results = define_results(writer, request.step, problem, run, spare_registers);
  const bool in_place = reads_weights_in_place(problem);
  const auto to_load = [&](const View& view) { return tiling.tf32x3 ? unrounded(view) : view; };
  const View weights = to_load(in_place ? weights_in_place(problem, run) : packed.in_runs_of(run));

  const Dim m_tiles = ceil_div(problem.m, tiling.m * (tiling.multicast ? 2 : 1));
  const std::int64_t n_tiles = divide_up(problem.n, tiling.n);
  std::vector<std::string> sizes;
  for (const Dim& size :
       Shape{problem.m, problem.n, problem.k_tiles(), tiling.splits * tiling.slices, m_tiles, n_tiles}) {
    sizes.push_back(writer.narrow_argument(size));
  }
  const auto of_order = [&](std::int64_t TileOrder::* member) {
    return writer.argument([=, chip = request.chip](Bindings bindings) {
      return TileOrder(tiling, problem, m_tiles.evaluate(bindings), chip).*member;
    });
  };
  sizes.push_back(text("int({})", of_order(&TileOrder::band)));
  sizes.push_back(text("{} != 0", of_order(&TileOrder::streams_weights)));
  sizes.push_back(writer.backwards());
  sizes.push_back(stream_k_text(writer, request, tiling, m_tiles * n_tiles));
  // Beside smaller blocks, the next kernel starts early and fetches its own weights.
  sizes.push_back(tiling.blocks == 1 ? writer.later_weights(weights) : "{}");
  const std::string windows = windows_text(writer, problem);
  const std::string inputs = writer.descriptor(
      problem.window ? im2col_map(to_load(problem.inputs), *problem.window, tiling.m, problem.tile_k())
                     : tiled_map(to_load(problem.inputs), {tiling.m, problem.tile_k()}));
  const std::string weight_map = writer.descriptor(
      in_place
          ? tiled_map(weights, {columns_loaded(problem, tiling) / (4 * run), run / 2, 4, 2, problem.tile_k()})
          : tiled_map(weights, {columns_loaded(problem, tiling), problem.tile_k()}));

  const std::string config =
      text(R"(struct Config {{
  static constexpr int tile_m = {}, tile_n = {}, row_bytes = {}, stages = {}, pingpong_groups = {}, warpgroups = {}, element_bytes = {};
  static constexpr bool im2col = {}, multicast = {}, split_k = {}, stream_k = {}, tf32x3 = {}, weights_in_place = {};
  static constexpr int producer_registers = {}, consumer_registers = {};
  static constexpr bool sliced = {}, alternates = {};
{}}};
)",
           tiling.m, tiling.n, problem.row_bytes, stages, tiling.pingpong_groups, tiling.warpgroups,
           size_of(weights.dtype), problem.window.has_value(), tiling.multicast, tiling.splits > 1,
           tiling.sharers > 0, tiling.tf32x3, in_place, registers.producer, registers.consumer,
           tiling.slices > 1, alternates(problem, tiling), block_scales_text(writer, problem));
  const std::string wgmma =
      define_wgmma("Wgmma", {problem.inputs.dtype, problem.weights.dtype, tiling.n, tiling.tf32x3});
  gpu::Kernel kernel = writer.finish(
      problem.window ? "hopper_conv" : "hopper_matmul",
      text(R"(#include "kernels/hopper_gemm.cuh"
{}{}{}{}
INGOT_KERNEL({}, {}) {{
  const auto windows = {};
  HopperGemm<Config, Wgmma, Results>(args, {{{}}}).run({}, {}, windows);
}}
)",
           problem.block_scales ? "#include \"kernels/hopper_block_scales.cuh\"\n" : "", results, config,
           wgmma, registers.threads, tiling.blocks, windows, join(sizes), inputs, weight_map));

  // With split-K each tile has a cluster to itself; otherwise blocks are persistent.
  const std::int64_t most_clusters = tiling.splits > 1 ? INT32_MAX : tiling.workers(request.chip);
  kernel.grid = [=, chip = request.chip](Bindings bindings) {
    const std::int64_t tiles = m_tiles.evaluate(bindings) * n_tiles * tiling.slices;
    return gpu::Grid{
        std::clamp(tiles, LastWave(tiling, tiles, chip).workers, most_clusters) * tiling.cluster(), 1, 1};
  };
  kernel.threads = registers.threads;
  kernel.cluster = tiling.cluster();
  kernel.shared_bytes = stages * (tiling.stage_bytes(problem.row_bytes) + (tiling.tf32x3 ? 32 : 16)) + 32 +
                        problem.column_cache_bytes(tiling.consumers(), tiling.n) + tiling.partials_bytes();
  return kernel;
}

}  // namespace

std::vector<gpu::Candidate> gemm_candidates(const gpu::StepRequest& request, const GemmProblem& problem,
                                            const PackedWeights& weights,
                                            const std::vector<GemmTiling>& tilings) {
  const auto shared = std::make_shared<const GemmProblem>(problem);
  std::vector<gpu::Candidate> candidates;
  for (const GemmTiling& tiling : tilings) {
    if (!can_load(problem, tiling, usual_run)) continue;
    const auto build = [request, shared, weights, tiling] {
      const auto write = [&](const gpu::StepRequest& own, const GemmProblem& its_problem) {
        return write_kernel(own, its_problem, weights, tiling);
      };
      if (tiling.slices > 1) return sliced_launches(request, *shared, tiling, write);
      const Dim blocks = gpu::blocks_in_an_image(request.step, tiling.m / tiling.warpgroups);
      return gpu::launches_with_extras(request, 4 * blocks,
                                       [&](const auto& own) { return write(own, *shared); });
    };
    candidates.push_back({tiling.name(), KernelFamily::native,
                          estimated_microseconds(tiling, problem, request), build,
                          tiling.slices == 1 && gpu::has_room_for_extras(request.step, tiling.n)});
  }
  return candidates;
}

std::vector<gpu::Candidate> hopper_gemm_candidates(const gpu::StepRequest& request) {
  // 3xTF32 takes what tf32 takes.
  const std::optional<GemmProblem> problem =
      gemm_problem({request.schedule, request.step, request.chip, /*allow_tf32=*/true});
  if (!problem) return {};
  const DType type = problem->inputs.dtype;
  const bool tf32x3 = gpu::takes_tf32x3(request, type, problem->taps * problem->channels);
  if (type == DType::f32 && !request.allow_tf32 && !tf32x3) return {};
  const PackedWeights weights(request.schedule, *problem);
  std::vector<gpu::Candidate> candidates;
  if (!tf32x3) add_patch_candidates(request, *problem, weights, candidates);
  std::ranges::move(gemm_candidates(request, *problem, weights, gemm_tilings(*problem, tf32x3, request)),
                    std::back_inserter(candidates));
  return candidates;
}

}  // namespace ingot::cuda
