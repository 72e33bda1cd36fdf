// The tilings of kernels/conv/staged_gemm.cuh. More warpgroups share each read of the weights, and hide each
// other's waits, but have fewer registers. Shared memory goes to whichever ring runs the least ahead.
#include "targets/cuda/hopper/conv/staged_tiles.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "base/check.h"
#include "targets/cuda/hopper/conv/slab_results.h"
#include "targets/cuda/hopper/costs.h"
#include "targets/cuda/hopper/results.h"
#include "targets/gpu/codegen/kernel_text.h"

namespace ingot::cuda {
namespace {

constexpr int most_stages = 16;
constexpr int deepest_staging = 4;
constexpr int barrier_bytes = 8 * (3 * 2 * most_stages + 16 * deepest_staging);

int up(std::int64_t size, std::int64_t unit) { return static_cast<int>(divide_up(size, unit)); }

/// The tiles that the busiest block takes.
int rounds_of(const StagedTiling& tiling, const StagedProblem& problem, const gpu::Chip& chip) {
  return up(up(problem.gemm.m.sample(), tiling.tile_m()), chip.sms * tiling.blocks / tiling.slices);
}

bool has_registers(const StagedTiling& tiling, const StagedProblem& problem) {
  const int sums = tiling.tile_n / 2;
  const int last_sums = problem.last_n() / 2;
  const int kept = problem.last ? tiling.tile_n * problem.kept_bytes() / 8 : 0;
  const int finishing = problem.kept_bytes() == 1 ? 46 : 44;
  // With one chunk, the first GEMM's sums are gone before the second starts.
  const int needed =
      tiling.chunks_per_block == 1 ? std::max(sums + kept / 2, kept + last_sums - 16) : sums + last_sums;
  // The assembler wants each wgmma to fit the registers that a thread starts with.
  const int at_launch = 65536 / (tiling.registers.threads * tiling.blocks) / 8 * 8;
  return std::max(needed, last_sums) + finishing <= tiling.registers.available &&
         std::max(sums, last_sums) + 32 <= at_launch;
}

/// Returns false if the least that the kernel needs does not fit.
bool divide_shared_memory(StagedTiling& tiling, const StagedProblem& problem, const gpu::Chip& chip) {
  const auto k_tiles = static_cast<int>(problem.gemm.k_tiles());
  const int chunks = tiling.chunks_per_block;
  const int panels = tiling.tile_n * problem.kept_bytes() / tiling.panel_bytes;
  const int least_inputs = chunks > 1 ? k_tiles : std::min(k_tiles, 2);
  if (least_inputs > most_stages) return false;
  tiling.inputs = {tiling.tile_m() * problem.gemm.row_bytes, least_inputs};
  tiling.weights = {tiling.tile_n * problem.gemm.row_bytes, std::min(k_tiles * chunks, 2)};
  tiling.last_weights = {problem.last_n() * tiling.tile_n * problem.kept_bytes(),
                         problem.last ? std::min(chunks, 2) : 0};
  tiling.staging = {tiling.tile_m() * tiling.panel_bytes, problem.residuals || problem.stages_result ? 2 : 0};
  const int room = chip.shared_bytes_per_sm / tiling.blocks - block_overhead_bytes;
  if (tiling.shared_bytes() > room) return false;

  struct Claim {
    StagedTiling::Buffers* buffers;
    /// So many are in use at once, and no more than `most` are of any use.
    int busy;
    int most;
    /// How many chunks ahead each further one lets its loads run. Weights come from the cache, and count
    /// double.
    double lead;
  };
  const int rounds = rounds_of(tiling, problem, chip);
  const std::array<Claim, 4> claims = {{
      {&tiling.inputs, chunks > 1 ? k_tiles - 1 : 1,
       static_cast<int>(std::min<std::int64_t>(std::int64_t{rounds} * k_tiles, most_stages)),
       1.0 * chunks / k_tiles},
      {&tiling.weights, 1, std::min(k_tiles * chunks, most_stages), (chunks > 1 ? 2.0 : 1.0) / k_tiles},
      {&tiling.last_weights, 0, problem.last ? std::min(chunks, most_stages) : 0, 2},
      {&tiling.staging, 1, problem.residuals ? deepest_staging : 0, 1.0 / panels},
  }};
  while (true) {
    const Claim* neediest = nullptr;
    const auto ahead = [](const Claim& claim) { return (claim.buffers->count - claim.busy) * claim.lead; };
    for (const Claim& claim : claims) {
      const bool can_grow =
          claim.buffers->count < claim.most && tiling.shared_bytes() + claim.buffers->bytes <= room;
      if (can_grow && (neediest == nullptr || ahead(claim) < ahead(*neediest))) neediest = &claim;
    }
    if (neediest == nullptr) return true;
    ++neediest->buffers->count;
  }
}

double estimated_microseconds(const StagedTiling& tiling, const StagedProblem& problem,
                              const gpu::StepRequest& request) {
  constexpr double latency_clocks = 900;
  const GemmProblem& gemm = problem.gemm;
  const auto k_tiles = static_cast<double>(gemm.k_tiles());
  const double chunks = tiling.chunks_per_block;
  const double kept_bytes = chunks * tiling.tile_n * problem.kept_bytes();

  // For one warpgroup's part of a tile. Staging shares shared memory's bandwidth with the wgmmas.
  const double staged_bytes =
      64 * kept_bytes * ((problem.residuals ? 2 : 0) + (problem.stages_result ? 2 : 0));
  const double multiplying = chunks * k_tiles * gemm.row_bytes / 32 * wgmma_clocks(tiling.tile_n) +
                             kept_bytes / 32 * problem.last_n() / 2 + staged_bytes / 256;
  double finishing = chunks * (epilogue_clocks(*problem.epilogue, 64 * tiling.tile_n, 2) + 60) +
                     60 * kept_bytes / tiling.panel_bytes;
  if (problem.last) finishing += epilogue_clocks(*problem.last_epilogue, 64 * problem.last_n(), 2);

  // For a block's tile. A short ring of weights waits for the cache, and inputs that are held can be replaced
  // only late.
  const auto streamed = [](const StagedTiling::Buffers& ring, double period) {
    return ring.count < period ? period : 0;
  };
  const double weight_tiles = streamed(tiling.weights, chunks * k_tiles);
  const double last_tiles = problem.last ? streamed(tiling.last_weights, chunks) : 0;
  const double bytes = k_tiles * tiling.inputs.bytes + weight_tiles * tiling.weights.bytes +
                       last_tiles * tiling.last_weights.bytes +
                       (problem.residuals ? tiling.tile_m() * kept_bytes : 0);
  const double receiving =
      std::max(bytes / sm_intake, gemm.window ? k_tiles * tiling.tile_m() * pixel_clocks : 0);
  const double late_inputs = chunks > 1 ? std::max(2 * k_tiles - tiling.inputs.count, 0.0) : 0;
  const double stall = late_inputs * tiling.inputs.bytes / sm_intake;
  const double waiting = weight_tiles * latency_clocks / std::max(tiling.weights.count - 1, 1);
  const double alone =
      std::max(multiplying, waiting) + 1.2 * finishing + chunks * (problem.last ? 400 : 250) + stall;

  const double tiles_per_sm =
      std::ceil(static_cast<double>(up(gemm.m.sample(), tiling.tile_m())) * tiling.slices / request.chip.sms);
  // Over a long K the warpgroups keep in step, and so their epilogues hide nothing.
  const double in_step = tiling.blocks == 1 && k_tiles > tiling.weights.count ? 0.8 : 0.3;
  // A quantization's clamps and casts take one instruction together.
  const double issuing = finishing * (problem.kept_bytes() == 1 ? 0.65 : 1);
  const double busy =
      tiling.warpgroups * (std::max(multiplying, issuing) + in_step * std::min(multiplying, issuing)) +
      (tiling.blocks == 1 ? stall : 0);
  const double clocks =
      std::max(tiles_per_sm * std::max(busy, receiving), rounds_of(tiling, problem, request.chip) * alone) +
      0.15 * tiles_per_sm * receiving + 0.5 * finishing / chunks + 1500;
  // The other kernels' models take their epilogues to run at the memory's rate. They fall short of it, and
  // most with a residual of bytes.
  const double advantage = tiles_per_sm == 1                                                  ? 1
                           : problem.residuals && problem.kept_bytes() == 1 && gemm.taps == 1 ? 0.72
                                                                                              : 0.9;
  // With two buffers, a residual is asked for only as the panel before it is opened.
  const double exposed = problem.residuals && tiling.staging.count < 3 ? 1.25 : 1;
  return advantage *
         launch_and_run_microseconds(exposed * clocks, tiles_per_sm > 1 ? 1 : tiling.blocks, request);
}

/// The best way to share the chunks among blocks. A second GEMM needs them all in one.
std::optional<StagedTiling> best_slicing(StagedTiling tiling, const StagedProblem& problem,
                                         const gpu::StepRequest& request) {
  const int chunks = up(problem.gemm.n, tiling.tile_n);
  const int entry_bytes = column_entry_bytes(*problem.epilogue, problem.gemm.axes, usual_run);
  std::optional<StagedTiling> best;
  for (int slices = 1; slices <= std::min(problem.last ? 1 : chunks, request.chip.sms / 2); ++slices) {
    tiling.slices = slices;
    tiling.chunks_per_block = up(chunks, slices);
    tiling.column_bytes = tiling.chunks_per_block * tiling.tile_n / usual_run * entry_bytes;
    if (up(chunks, tiling.chunks_per_block) != slices || !has_registers(tiling, problem) ||
        !divide_shared_memory(tiling, problem, request.chip)) {
      continue;
    }
    tiling.microseconds = estimated_microseconds(tiling, problem, request);
    if (!best || tiling.microseconds < best->microseconds) best = tiling;
  }
  return best;
}

}  // namespace

int StagedProblem::last_run() const { return last ? stored_run(*last_epilogue, last->n) : usual_run; }

int StagedProblem::last_n() const {
  return last ? static_cast<int>(round_up(last->n, std::int64_t{4} * last_run())) : 0;
}

int StagedTiling::shared_bytes() const {
  int bytes = column_bytes + last_column_bytes + barrier_bytes;
  for (const Buffers& buffers : {inputs, weights, last_weights, staging})
    bytes += buffers.bytes * buffers.count;
  return bytes;
}

std::string StagedTiling::name() const {
  return text("hopper staged {}x{} b{}{}", tile_m(), tile_n, blocks,
              last_weights.count > 0 ? ", then a GEMM" : "");
}

std::vector<StagedTiling> staged_tilings(const StagedProblem& problem, const gpu::StepRequest& request) {
  constexpr std::pair<int, int> blocks[] = {{4, 1}, {3, 1}, {2, 1}, {2, 2}, {1, 2}};
  std::vector<StagedTiling> tilings;
  for (const int tile_n : {128, 64, 32}) {
    const int row_bytes = tile_n * problem.kept_bytes();
    const bool is_narrowest = row_bytes == 64;
    if (row_bytes < 64 || (2 * problem.gemm.n <= tile_n && !is_narrowest) ||
        (tile_n == 32 && problem.gemm.n > 32))
      continue;
    for (const auto& [warpgroups, per_sm] : blocks) {
      StagedTiling tiling = {.warpgroups = warpgroups,
                             .blocks = per_sm,
                             .tile_n = tile_n,
                             .panel_bytes = std::min(row_bytes, 128),
                             // Asking for all the registers gets a whole producer warpgroup.
                             .registers = plan_registers(warpgroups, per_sm, 256)};
      if (problem.last) {
        const int width = gpu::power_of_two_factor(problem.last->n, problem.last_run());
        tiling.last_column_bytes =
            problem.last_n() / width * column_entry_bytes(*problem.last_epilogue, problem.last->axes, width);
      }
      if (const std::optional<StagedTiling> best = best_slicing(tiling, problem, request))
        tilings.push_back(*best);
    }
  }
  return tilings;
}

}  // namespace ingot::cuda
