// The tilings of Hopper's GEMM, cooperative and ping-pong, with their multicast and split-K variants, and a
// cost model in clocks. Multicast halves the weights' traffic from L2 on large problems; split-K fills the
// SMs on small ones.
#include "targets/cuda/hopper/gemm_tiles.h"

#include <algorithm>
#include <cmath>

#include "base/check.h"
#include "targets/cuda/hopper/costs.h"

namespace ingot::cuda {
namespace {

// m, n, warpgroups in a group, ping-pong groups, blocks.
constexpr GemmTiling shapes[] = {
    // Several warpgroups on one large tile move the fewest bytes.
    {128, 256, 2, 1, 1},
    {128, 192, 2, 1, 1},
    {256, 128, 2, 1, 1},
    {192, 128, 3, 1, 1},
    {128, 128, 2, 1, 1},
    // Ping-pong hides the epilogue.
    {128, 160, 1, 2, 1},
    {128, 128, 1, 2, 1},
    {128, 96, 1, 2, 1},
    {128, 128, 2, 2, 1},
    {256, 64, 2, 2, 1},
    {256, 32, 2, 2, 1},
    {64, 128, 1, 3, 1},
    // Small blocks fill the chip on small problems, and start early.
    {128, 128, 1, 1, 2},
    {128, 64, 2, 1, 2},
    {128, 32, 2, 1, 3},
    {64, 128, 1, 1, 2},
    {64, 64, 1, 1, 2},
    {64, 32, 1, 1, 2},
};

std::int64_t tile_count(const GemmTiling& tiling, const GemmProblem& problem) {
  return round_up(divide_up(problem.m.sample(), tiling.m), tiling.multicast ? 2 : 1) *
         divide_up(problem.n, tiling.n);
}

}  // namespace

int GemmTiling::partials_bytes() const {
  return static_cast<int>(divide_up(4, splits)) * (splits - 1) * 16 * n * 4;
}

int GemmTiling::stages(const GemmProblem& problem, const gpu::Chip& chip) const {
  constexpr int most_stages = 16;
  const int room = chip.shared_bytes_per_sm / blocks - block_overhead_bytes - partials_bytes() -
                   problem.column_cache_bytes(consumers(), n);
  return std::min(room / stage_bytes(problem.row_bytes), most_stages);
}

std::string GemmTiling::name() const {
  return text("hopper {}x{} w{}b{}{}{}{}", m, n, warpgroups, blocks,
              pingpong_groups > 1 ? text(" ping-pong {}", pingpong_groups) : "",
              multicast ? " multicast" : "", splits > 1 ? text(" split-K {}", splits) : "");
}

std::vector<GemmTiling> gemm_tilings(const GemmProblem& problem, const gpu::Chip& chip) {
  std::vector<GemmTiling> tilings;
  for (GemmTiling tiling : shapes) {
    const std::int64_t tiles = tile_count(tiling, problem);
    const bool is_smallest = tiling.m == 64 && tiling.n == 32;
    const bool is_mostly_empty =
        problem.n * 2 <= tiling.n || (tiling.m > 64 && problem.m.sample() * 2 <= tiling.m);
    if (is_mostly_empty && !is_smallest) continue;
    // Three warpgroups serve to fill a few rounds of tiles evenly. Over many with a long K they draw more
    // power than wider tiles, which a short timing does not show.
    if (tiling.warpgroups == 3 && problem.k_tiles() >= 16 && tiles > 4 * chip.sms) continue;
    tilings.push_back(tiling);

    if (tiling.blocks == 1 && tiling.n >= 96 && problem.m.sample() > 4 * tiling.m && problem.k_tiles() >= 4) {
      tilings.push_back(tiling);
      tilings.back().multicast = true;
    }
    if (tiling.m != 64 || tiling.pingpong_groups > 1) continue;
    for (const int splits : {2, 3, 4, 6, 8}) {
      tiling.splits = splits;
      if (tiles * splits <= 2 * chip.sms && problem.k_tiles() >= 2 * splits &&
          tiling.stages(problem, chip) >= 2) {
        tilings.push_back(tiling);
      }
    }
  }
  return tilings;
}

double estimated_microseconds(const GemmTiling& tiling, const GemmProblem& problem,
                              const gpu::StepRequest& request) {
  // Bytes a clock from L2 to all SMs.
  constexpr double chip_intake = 4600;

  const gpu::Chip& chip = request.chip;
  const auto blocks = static_cast<double>(tile_count(tiling, problem) * tiling.splits);
  const double rounds = std::ceil(blocks / chip.sms);
  const double k_tiles = std::ceil(static_cast<double>(problem.k_tiles()) / tiling.splits);

  const double multiplying = tiling.m / 64.0 * problem.row_bytes / 32 * wgmma_clocks(tiling.n);
  const double received = std::max(tiling.stage_bytes(problem.row_bytes) / sm_intake,
                                   problem.window ? tiling.m * pixel_clocks : 0);
  const double fetched = (tiling.m + tiling.n / (tiling.multicast ? 2.0 : 1.0)) * problem.row_bytes * blocks /
                         rounds / chip_intake;
  const double mainloop =
      k_tiles * (std::max({multiplying, received, fetched}) + 0.1 * std::min(multiplying, fetched));

  const double epilogue = 400 + epilogue_clocks(request.step.fused, tiling.m * tiling.n, tiling.warpgroups);
  const bool overlaps = tiling.pingpong_groups > 1 || tiling.blocks > 1;
  const double each = overlaps ? std::max(mainloop, (mainloop + epilogue) / 2) : mainloop + epilogue;
  const double clocks =
      (rounds - 1) * each + mainloop + epilogue + (tiling.splits > 1 ? 500 + 60 * tiling.splits : 0);
  return launch_and_run_microseconds(clocks, tiling.blocks, request);
}

}  // namespace ingot::cuda
