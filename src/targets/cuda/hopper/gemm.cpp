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
  if (!problem.window) return "{}";
  const auto& [down, across] = *problem.window;
  const auto both = [&](const Dim& first, const Dim& second) {
    const std::string first_text = writer.narrow_argument(first);
    return text("{{{}, {}}}", first_text, writer.narrow_argument(second));
  };
  const std::vector<std::string> outputs = {writer.divisor(across.output), writer.divisor(down.output)};
  const std::vector<std::string> members = {
      "{" + join(outputs) + "}",           both(across.stride, down.stride),
      both(across.pad, down.pad),          both(across.dilation, down.dilation),
      writer.narrow_argument(across.size), writer.narrow_argument(problem.chunks())};
  return "{" + join(members, ",\n      ") + "}";
}

/// A thread that stores bytes holds enough for a whole vector, if it has the registers for their scales.
int run_for(const Step& step, const GemmProblem& problem, const MatrixTiling& tiling, int spare_registers) {
  constexpr int long_run = 2 * usual_run;
  constexpr int fewest_spare_registers = 24;
  const auto stores_bytes = [](const Store& store) { return size_of(store.view.dtype) == 1; };
  const bool fits = problem.columns % long_run == 0 && tiling.columns % (4 * long_run) == 0 &&
                    spare_registers >= fewest_spare_registers;
  return fits && std::ranges::all_of(step.fused.stores, stores_bytes) ? long_run : usual_run;
}

gpu::Kernel write_kernel(const gpu::StepRequest& request, const GemmProblem& problem,
                         const PackedWeights& packed, const MatrixTiling& tiling) {
  gpu::KernelWriter writer(request.schedule);
  const int stages = tiling.stages(problem, request.chip);
  const RegisterPlan registers = plan_registers(tiling.consumers(), tiling.blocks,
                                                tiling.accumulators_per_thread() * 5 / 4 + working_registers);
  const int spare_registers = registers.available - tiling.accumulators_per_thread() - working_registers;
  const int run = run_for(request.step, problem, tiling, spare_registers);
  const std::string results = define_results(writer, request.step, problem, run, spare_registers);
  const View weights = packed.in_runs_of(run);

  const Dim row_tiles = ceil_div(problem.rows, tiling.rows * (tiling.multicast ? 2 : 1));
  const std::int64_t column_tiles = divide_up(problem.columns, tiling.columns);
  // The tiles in flight form a near square, so that they share rows and weights in L2.
  const int band = column_tiles <= 4 ? 1 : 2048 / tiling.rows / (tiling.multicast ? 2 : 1);
  std::vector<std::string> sizes;
  for (const Dim& size :
       Shape{problem.rows, problem.columns, problem.steps(), tiling.splits, row_tiles, column_tiles, band}) {
    sizes.push_back(writer.narrow_argument(size));
  }
  sizes.push_back(writer.backwards());
  const std::string windows = windows_text(writer, problem);
  const std::string inputs = writer.descriptor(
      problem.window ? im2col_map(problem.inputs, *problem.window, tiling.rows, problem.depth())
                     : tiled_map(problem.inputs, {tiling.rows, problem.depth()}));
  const std::string weight_map =
      writer.descriptor(tiled_map(weights, {tiling.columns / (tiling.multicast ? 2 : 1), problem.depth()}));

  const std::string config = text(R"(struct Config {{
  static constexpr int rows = {}, columns = {}, row_bytes = {}, stages = {}, teams = {}, warpgroups = {}, element_bytes = {};
  static constexpr bool windowed = {}, multicast = {}, split = {};
  static constexpr int producer_registers = {}, consumer_registers = {};
}};
)",
                                  tiling.rows, tiling.columns, problem.row_bytes, stages, tiling.teams,
                                  tiling.warpgroups, size_of(weights.dtype), problem.window.has_value(),
                                  tiling.multicast, tiling.splits > 1, registers.loader, registers.worker);
  const std::string product = define_wgmma("Wgmma", {problem.inputs.dtype, weights.dtype, tiling.columns});
  gpu::Kernel kernel = writer.finish(problem.window ? "hopper_conv" : "hopper_matmul",
                                     text(R"(#include "kernels/hopper_gemm.cuh"
{}{}{}
INGOT_KERNEL({}, {}) {{
  const Windows windows = {};
  HopperGemm<Config, Wgmma, Results>(args, {{{}}}).run({}, {}, windows);
}}
)",
                                          results, config, product, registers.threads, tiling.blocks, windows,
                                          join(sizes), inputs, weight_map));

  // A split tile has a cluster to itself; otherwise blocks stay and take tile after tile.
  const std::int64_t most_clusters =
      tiling.splits > 1 ? INT32_MAX : request.chip.sms * tiling.blocks / tiling.cluster();
  kernel.grid = [=](Bindings bindings) {
    return gpu::Grid{std::min(row_tiles.evaluate(bindings) * column_tiles, most_clusters) * tiling.cluster(),
                     1, 1};
  };
  kernel.threads = registers.threads;
  kernel.cluster = tiling.cluster();
  kernel.shared_bytes = stages * (tiling.stage_bytes(problem.row_bytes) + 16) + 32 +
                        problem.shelf_bytes(tiling.consumers(), tiling.columns) + tiling.incoming_bytes();
  return kernel;
}

}  // namespace

std::vector<gpu::Candidate> hopper_matrix_candidates(const gpu::StepRequest& request) {
  const std::optional<GemmProblem> problem = matrix_problem(request);
  if (!problem) return {};
  const auto shared = std::make_shared<const GemmProblem>(*problem);
  const PackedWeights weights(request.schedule, *problem);
  std::vector<gpu::Candidate> candidates;
  add_patch_candidates(request, *problem, weights, candidates);
  for (const MatrixTiling& tiling : matrix_tilings(*problem, request.chip)) {
    const auto build = [request, shared, weights, tiling] {
      return std::vector<gpu::Launch>{write_kernel(request, *shared, weights, tiling)};
    };
    candidates.push_back(
        {tiling.name(), KernelFamily::native, estimated_microseconds(tiling, *problem, request), build});
  }
  return candidates;
}

}  // namespace ingot::cuda
