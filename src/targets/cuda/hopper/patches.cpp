// Offers kernels/hopper_patches.cuh for convolutions of stride 1, with each N tile whose weights leave shared
// memory for at least two pipeline stages.
#include "targets/cuda/hopper/patches.h"

#include <algorithm>
#include <cmath>

#include "base/check.h"
#include "targets/cuda/hopper/costs.h"
#include "targets/cuda/hopper/hopper.h"
#include "targets/cuda/hopper/patch_grid.h"
#include "targets/cuda/hopper/tma.h"
#include "targets/cuda/hopper/wgmma.h"

namespace ingot::cuda {
namespace {

/// Each tap is unrolled.
constexpr std::int64_t most_taps = 49;
constexpr std::int64_t most_chunks = 8;
constexpr int most_stages = 6;
constexpr int longest_box_side = 256;

/// See kernels/hopper_patches.cuh.
struct PatchTiling {
  int n = 0;
  int warpgroups = 0;
  /// On one SM.
  int blocks = 1;
};

constexpr PatchTiling tilings[] = {{128, 2, 1}, {128, 3, 1}, {64, 2, 1}, {64, 4, 1},
                                   {64, 2, 2},  {32, 2, 1},  {32, 4, 1}, {32, 3, 2}};

class PatchKernel {
 public:
  PatchKernel(const gpu::StepRequest& request, const GemmProblem& problem, const PatchGrid& grid,
              const PatchTiling& tiling)
      : request_(request),
        problem_(problem),
        grid_(grid),
        tiling_(tiling),
        n_tiles_(divide_up(problem.n, tiling.n)) {}

  bool fits() const {
    return stages() >= 2 && n_tiles_ <= request_.chip.sms / 8 &&
           (problem_.n * 2 > tiling_.n || tiling_.n == 32) && gpu::fits_32_bits(grid_.count());
  }

  std::string name() const {
    return text("hopper patches by {} w{}b{}", tiling_.n, tiling_.warpgroups, tiling_.blocks);
  }

  double microseconds() const {
    const double rounds =
        std::ceil(static_cast<double>(grid_.count().sample() * n_tiles_) / request_.chip.sms);
    const double multiplying =
        static_cast<double>(problem_.k_tiles()) * problem_.row_bytes / 32 * wgmma_clocks(tiling_.n);
    const double loading = static_cast<double>(problem_.chunks() * grid_.pixels()) * pixel_clocks;
    const double epilogue = epilogue_clocks(request_.step.fused, 64 * tiling_.n, 2);
    const double each = std::max({multiplying, loading, epilogue});
    const double idle = (multiplying + epilogue) / (tiling_.warpgroups * tiling_.blocks) / 2;
    const double clocks =
        static_cast<double>(weight_bytes()) / sm_intake + rounds * (each + idle) + epilogue + 400;
    return launch_and_run_microseconds(clocks, tiling_.blocks, request_);
  }

  gpu::Kernel write(const PackedWeights& packed) const {
    gpu::KernelWriter writer(request_.schedule);
    const int accumulators = tiling_.n / 2;
    const RegisterPlan registers =
        plan_registers(tiling_.warpgroups, tiling_.blocks, accumulators * 5 / 4 + working_registers);
    const std::string results = define_results(writer, request_.step, problem_, usual_run,
                                               registers.available - accumulators - working_registers);
    const View weights = packed.in_runs_of(usual_run);
    const std::string config =
        text(R"(struct Config {{
  static constexpr int tile_n = {}, row_bytes = {}, element_bytes = {}, chunks = {};
  {}
  static constexpr int warpgroups = {}, stages = {}, stage_bytes = {};
  static constexpr int producer_registers = {}, consumer_registers = {};
}};
)",
             tiling_.n, problem_.row_bytes, size_of(weights.dtype), problem_.chunks(), grid_.window_config(),
             tiling_.warpgroups, stages(), stage_bytes(), registers.producer, registers.consumer);
    const std::vector<std::string> members = {grid_.initializer(writer), writer.narrow_argument(problem_.n),
                                              writer.narrow_argument(n_tiles_)};
    const std::string inputs =
        writer.descriptor(tiled_map(problem_.inputs, {1, static_cast<int>(grid_.height()),
                                                      static_cast<int>(grid_.width()), problem_.tile_k()}));
    const std::string weight_map = writer.descriptor(tiled_map(weights, {tiling_.n, problem_.tile_k()}));
    gpu::Kernel kernel = writer.finish(
        "hopper_patches",
        text(R"(#include "kernels/hopper_patches.cuh"
{}{}{}
INGOT_KERNEL({}, {}) {{
  HopperPatches<Config, Wgmma, Results>(args, {{{}}}).run({}, {});
}}
)",
             results, config, define_wgmma("Wgmma", {problem_.inputs.dtype, weights.dtype, tiling_.n}),
             registers.threads, tiling_.blocks, join(members, ",\n      "), inputs, weight_map));
    kernel.grid = [patches = grid_.count(), n_tiles = n_tiles_,
                   most = request_.chip.sms * tiling_.blocks / n_tiles_](Bindings bindings) {
      return gpu::Grid{std::min(patches.evaluate(bindings), most) * n_tiles, 1, 1};
    };
    kernel.threads = registers.threads;
    kernel.shared_bytes =
        static_cast<int>(weight_bytes() + column_cache_bytes() +
                         stages() * tiling_.warpgroups * (stage_bytes() + 16) + 8 * most_chunks);
    return kernel;
  }

 private:
  std::int64_t weight_bytes() const { return problem_.k_tiles() * tiling_.n * problem_.row_bytes; }
  int column_cache_bytes() const { return problem_.column_cache_bytes(tiling_.warpgroups, tiling_.n); }
  /// In whole periods of the swizzle.
  std::int64_t stage_bytes() const { return round_up(grid_.pixels(), 8) * problem_.row_bytes; }

  /// For each warpgroup.
  std::int64_t stages() const {
    const std::int64_t room = request_.chip.shared_bytes_per_sm / tiling_.blocks - block_overhead_bytes -
                              weight_bytes() - column_cache_bytes();
    return std::min<std::int64_t>(room / (tiling_.warpgroups * stage_bytes()), most_stages);
  }

  gpu::StepRequest request_;
  GemmProblem problem_;
  PatchGrid grid_;
  PatchTiling tiling_;
  std::int64_t n_tiles_;
};

}  // namespace

void add_patch_candidates(const gpu::StepRequest& request, const GemmProblem& problem,
                          const PackedWeights& weights, std::vector<gpu::Candidate>& candidates) {
  if (!problem.window || problem.taps == 1 || problem.taps > most_taps || problem.chunks() > most_chunks)
    return;
  const PatchGrid grid = {problem.inputs.shape[0], (*problem.window)[0], (*problem.window)[1]};
  if (!grid.has_sides_within(longest_box_side)) return;
  for (const PatchTiling& tiling : tilings) {
    const PatchKernel kernel(request, problem, grid, tiling);
    if (!kernel.fits()) continue;
    candidates.push_back({kernel.name(), KernelFamily::native, kernel.microseconds(),
                          [kernel, weights] { return std::vector<gpu::Launch>{kernel.write(weights)}; }});
  }
}

}  // namespace ingot::cuda
