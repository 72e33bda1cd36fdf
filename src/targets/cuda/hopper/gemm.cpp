// Offers kernels/hopper_gemm.cuh for each tiling of gemm_tiles.h, and writes its configuration, its TMA
// tensor maps and its persistent grid. Weights that need packing are packed at compile time, once for all
// the candidates.
#include <algorithm>
#include <memory>

#include "base/check.h"
#include "targets/cuda/hopper/costs.h"
#include "targets/cuda/hopper/gemm_tiles.h"
#include "targets/cuda/hopper/hopper.h"
#include "targets/cuda/hopper/patches.h"
#include "targets/cuda/hopper/results.h"
#include "targets/cuda/hopper/tma.h"
#include "targets/cuda/hopper/wgmma.h"

namespace ingot::cuda {
namespace {

std::string windows_text(gpu::KernelWriter& writer, const GemmProblem& problem) {
  if (!problem.window) return "Windows<1>{}";
  std::vector<std::string> axes;
  for (const WindowAxis& axis : *problem.window) {
    std::vector<std::string> members = {writer.divisor(axis.output)};
    for (const Dim& size : Shape{axis.stride, axis.pad, axis.dilation, axis.size})
      members.push_back(writer.narrow_argument(size));
    axes.insert(axes.begin(), "{" + join(members) + "}");
  }
  return text("Windows<{}>{{{{{}}}, {}}}", axes.size(), join(axes, ",\n      "),
              writer.narrow_argument(problem.chunks()));
}

/// The columns of a tile that one block loads.
int columns_loaded(const GemmTiling& tiling) { return tiling.n / (tiling.multicast ? 2 : 1); }

/// Weights that are read in place come in whole groups of 4 runs.
bool can_load(const GemmProblem& problem, const GemmTiling& tiling, int run) {
  return !reads_weights_in_place(problem) ||
         (problem.n % (4 * run) == 0 && columns_loaded(tiling) % (4 * run) == 0);
}

/// A thread that stores a byte for each column holds enough for a whole vector, if it has the registers for
/// their scales.
int run_for(const Step& step, const GemmProblem& problem, const GemmTiling& tiling, int spare_registers) {
  constexpr int long_run = 2 * usual_run;
  constexpr int fewest_spare_registers = 24;
  const auto stores_bytes = [&](const Store& store) {
    return size_of(store.view.dtype) <= (step.fused.is_paired ? 2 : 1);
  };
  const bool fits = problem.n % long_run == 0 && tiling.n % (4 * long_run) == 0 &&
                    spare_registers >= fewest_spare_registers && can_load(problem, tiling, long_run);
  return fits && std::ranges::all_of(step.fused.stores, stores_bytes) ? long_run : usual_run;
}

gpu::Kernel write_kernel(const gpu::StepRequest& request, const GemmProblem& problem,
                         const PackedWeights& packed, const GemmTiling& tiling) {
  gpu::KernelWriter writer(request.schedule);
  const int stages = tiling.stages(problem, request.chip);
  const RegisterPlan registers = plan_registers(tiling.consumers(), tiling.blocks,
                                                tiling.accumulators_per_thread() * 5 / 4 + working_registers);
  const int spare_registers = registers.available - tiling.accumulators_per_thread() - working_registers;
  const int run = run_for(request.step, problem, tiling, spare_registers);
  const std::string results = define_results(writer, request.step, problem, run, spare_registers);
  const bool in_place = reads_weights_in_place(problem);
  const View weights = in_place ? weights_in_place(problem, run) : packed.in_runs_of(run);

  const Dim m_tiles = ceil_div(problem.m, tiling.m * (tiling.multicast ? 2 : 1));
  const std::int64_t n_tiles = divide_up(problem.n, tiling.n);
  // The tiles in flight form a near square, so that they share A and B in L2.
  const int band = n_tiles <= 4 ? 1 : 2048 / tiling.m / (tiling.multicast ? 2 : 1);
  std::vector<std::string> sizes;
  for (const Dim& size :
       Shape{problem.m, problem.n, problem.k_tiles(), tiling.splits, m_tiles, n_tiles, band}) {
    sizes.push_back(writer.narrow_argument(size));
  }
  sizes.push_back(writer.backwards());
  const std::string windows = windows_text(writer, problem);
  const std::string inputs = writer.descriptor(
      problem.window ? im2col_map(problem.inputs, *problem.window, tiling.m, problem.tile_k())
                     : tiled_map(problem.inputs, {tiling.m, problem.tile_k()}));
  const std::string weight_map = writer.descriptor(
      in_place ? tiled_map(weights, {columns_loaded(tiling) / (4 * run), run / 2, 4, 2, problem.tile_k()})
               : tiled_map(weights, {columns_loaded(tiling), problem.tile_k()}));

  const std::string config =
      text(R"(struct Config {{
  static constexpr int tile_m = {}, tile_n = {}, row_bytes = {}, stages = {}, pingpong_groups = {}, warpgroups = {}, element_bytes = {};
  static constexpr bool im2col = {}, multicast = {}, split_k = {}, weights_in_place = {};
  static constexpr int producer_registers = {}, consumer_registers = {};
}};
)",
           tiling.m, tiling.n, problem.row_bytes, stages, tiling.pingpong_groups, tiling.warpgroups,
           size_of(weights.dtype), problem.window.has_value(), tiling.multicast, tiling.splits > 1, in_place,
           registers.producer, registers.consumer);
  const std::string wgmma = define_wgmma("Wgmma", {problem.inputs.dtype, weights.dtype, tiling.n});
  gpu::Kernel kernel = writer.finish(problem.window ? "hopper_conv" : "hopper_matmul",
                                     text(R"(#include "kernels/hopper_gemm.cuh"
{}{}{}
INGOT_KERNEL({}, {}) {{
  const auto windows = {};
  HopperGemm<Config, Wgmma, Results>(args, {{{}}}).run({}, {}, windows);
}}
)",
                                          results, config, wgmma, registers.threads, tiling.blocks, windows,
                                          join(sizes), inputs, weight_map));

  // With split-K each tile has a cluster to itself; otherwise blocks are persistent.
  const std::int64_t most_clusters =
      tiling.splits > 1 ? INT32_MAX : request.chip.sms * tiling.blocks / tiling.cluster();
  kernel.grid = [=](Bindings bindings) {
    return gpu::Grid{std::min(m_tiles.evaluate(bindings) * n_tiles, most_clusters) * tiling.cluster(), 1, 1};
  };
  kernel.threads = registers.threads;
  kernel.cluster = tiling.cluster();
  kernel.shared_bytes = stages * (tiling.stage_bytes(problem.row_bytes) + 16) + 32 +
                        problem.column_cache_bytes(tiling.consumers(), tiling.n) + tiling.partials_bytes();
  return kernel;
}

}  // namespace

std::vector<gpu::Candidate> hopper_gemm_candidates(const gpu::StepRequest& request) {
  const std::optional<GemmProblem> problem = gemm_problem(request);
  if (!problem) return {};
  const auto shared = std::make_shared<const GemmProblem>(*problem);
  const PackedWeights weights(request.schedule, *problem);
  std::vector<gpu::Candidate> candidates;
  add_patch_candidates(request, *problem, weights, candidates);
  for (const GemmTiling& tiling : gemm_tilings(*problem, request.chip)) {
    if (!can_load(*problem, tiling, usual_run)) continue;
    const auto build = [request, shared, weights, tiling] {
      return std::vector<gpu::Launch>{write_kernel(request, *shared, weights, tiling)};
    };
    candidates.push_back(
        {tiling.name(), KernelFamily::native, estimated_microseconds(tiling, *problem, request), build});
  }
  return candidates;
}

}  // namespace ingot::cuda
