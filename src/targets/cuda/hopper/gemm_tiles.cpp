#include "targets/cuda/hopper/gemm_tiles.h"

#include <algorithm>
#include <cmath>

#include "base/check.h"
#include "targets/cuda/hopper/costs.h"

namespace ingot::cuda {
namespace {

// rows, columns, warpgroups in a team, teams, blocks.
constexpr MatrixTiling shapes[] = {
    // Several warpgroups on one large tile move the fewest bytes.
    {128, 256, 2, 1, 1},
    {128, 192, 2, 1, 1},
    {256, 128, 2, 1, 1},
    {192, 128, 3, 1, 1},
    {128, 128, 2, 1, 1},
    // Teams hide the epilogue.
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

std::int64_t tile_count(const MatrixTiling& tiling, const GemmProblem& problem) {
  return round_up(divide_up(problem.rows.sample(), tiling.rows), tiling.multicast ? 2 : 1) *
         divide_up(problem.columns, tiling.columns);
}

}  // namespace

int MatrixTiling::incoming_bytes() const {
  return static_cast<int>(divide_up(4, splits)) * (splits - 1) * 16 * columns * 4;
}

int MatrixTiling::stages(const GemmProblem& problem, const gpu::Chip& chip) const {
  constexpr int most_stages = 16;
  const int room = chip.shared_bytes_per_sm / blocks - block_overhead_bytes - incoming_bytes() -
                   problem.shelf_bytes(consumers(), columns);
  return std::min(room / stage_bytes(problem.row_bytes), most_stages);
}

std::string MatrixTiling::name() const {
  return text("hopper {}x{} w{}t{}b{}{}{}", rows, columns, warpgroups, teams, blocks,
              multicast ? " multicast" : "", splits > 1 ? text(" split {}", splits) : "");
}

std::vector<MatrixTiling> matrix_tilings(const GemmProblem& problem, const gpu::Chip& chip) {
  std::vector<MatrixTiling> tilings;
  for (MatrixTiling tiling : shapes) {
    const std::int64_t tiles = tile_count(tiling, problem);
    const bool is_smallest = tiling.rows == 64 && tiling.columns == 32;
    const bool is_mostly_empty = problem.columns * 2 <= tiling.columns ||
                                 (tiling.rows > 64 && problem.rows.sample() * 2 <= tiling.rows);
    if (is_mostly_empty && !is_smallest) continue;
    // Three warpgroups serve to fill a few turns evenly. Over many deep ones they draw more power than wider
    // tiles, which a short timing does not show.
    if (tiling.warpgroups == 3 && problem.steps() >= 16 && tiles > 4 * chip.sms) continue;
    tilings.push_back(tiling);

    if (tiling.blocks == 1 && tiling.columns >= 96 && problem.rows.sample() > 4 * tiling.rows &&
        problem.steps() >= 4) {
      tilings.push_back(tiling);
      tilings.back().multicast = true;
    }
    if (tiling.rows != 64 || tiling.teams > 1) continue;
    for (const int splits : {2, 3, 4, 6, 8}) {
      tiling.splits = splits;
      if (tiles * splits <= 2 * chip.sms && problem.steps() >= 2 * splits &&
          tiling.stages(problem, chip) >= 2) {
        tilings.push_back(tiling);
      }
    }
  }
  return tilings;
}

double estimated_microseconds(const MatrixTiling& tiling, const GemmProblem& problem,
                              const gpu::StepRequest& request) {
  // Bytes a clock from L2 to all processors.
  constexpr double chip_intake = 4600;

  const gpu::Chip& chip = request.chip;
  const auto blocks = static_cast<double>(tile_count(tiling, problem) * tiling.splits);
  const double turns = std::ceil(blocks / chip.sms);
  const double steps = std::ceil(static_cast<double>(problem.steps()) / tiling.splits);

  const double multiplying = tiling.rows / 64.0 * problem.row_bytes / 32 * product_clocks(tiling.columns);
  const double received = std::max(tiling.stage_bytes(problem.row_bytes) / sm_intake,
                                   problem.window ? tiling.rows * pixel_clocks : 0);
  const double fetched = (tiling.rows + tiling.columns / (tiling.multicast ? 2.0 : 1.0)) * problem.row_bytes *
                         blocks / turns / chip_intake;
  const double mainloop =
      steps * (std::max({multiplying, received, fetched}) + 0.1 * std::min(multiplying, fetched));

  const double epilogue =
      400 + epilogue_clocks(request.step.fused, tiling.rows * tiling.columns, tiling.warpgroups);
  const bool overlaps = tiling.teams > 1 || tiling.blocks > 1;
  const double each = overlaps ? std::max(mainloop, (mainloop + epilogue) / 2) : mainloop + epilogue;
  const double clocks =
      (turns - 1) * each + mainloop + epilogue + (tiling.splits > 1 ? 500 + 60 * tiling.splits : 0);
  return launch_and_run_microseconds(clocks, tiling.blocks, request);
}

}  // namespace ingot::cuda
