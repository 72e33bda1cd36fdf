// The tilings of Hopper's GEMM, cooperative and ping-pong, with their multicast, split-K and stream-K
// variants, and a cost model in clocks. Multicast halves the weights' traffic from L2 on large problems;
// split-K fills the SMs on small ones, and stream-K in the last wave of any.
#include "targets/cuda/hopper/gemm_tiles.h"

#include <algorithm>
#include <cmath>
#include <span>

#include "base/check.h"
#include "targets/cuda/hopper/costs.h"
#include "targets/cuda/hopper/results.h"
#include "targets/cuda/hopper/sliced_k.h"

namespace ingot::cuda {
namespace {

// m, n, warpgroups in a group, ping-pong groups, blocks.
constexpr GemmTiling shapes[] = {
    // Several warpgroups on one large tile move the fewest bytes.
    {128, 256, 2, 1, 1},
    {128, 192, 2, 1, 1},
    {256, 128, 2, 1, 1},
    {192, 192, 3, 1, 1},
    {192, 128, 3, 1, 1},
    {128, 160, 2, 1, 1},
    {128, 128, 2, 1, 1},
    {128, 96, 2, 1, 1},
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
    // With an SM to itself, one has the stages to keep a long K in flight.
    {64, 64, 1, 1, 1},
};

// 3xTF32 holds a second set of accumulators. One warpgroup splits and adds while another multiplies.
constexpr GemmTiling tf32x3_shapes[] = {
    {128, 128, 2, 1, 1}, {256, 96, 2, 1, 1}, {192, 96, 3, 1, 1}, {192, 64, 3, 1, 1},
    {128, 64, 2, 1, 1},  {192, 32, 3, 1, 1}, {64, 64, 1, 1, 2},  {64, 32, 1, 1, 2},
};

/// What a block takes to write a tile's accumulators to L2, or to read them, while the others do so too.
double exchange_clocks(const GemmTiling& tiling) { return 800 + tiling.m * tiling.n * 4 / 32.0; }

/// The tensor cores' time for one K tile.
double multiplying_clocks(const GemmTiling& tiling, const GemmProblem& problem) {
  const double wgmmas = tiling.m / 64.0 * problem.row_bytes / 32;
  if (!tiling.tf32x3) return wgmmas * wgmma_clocks(tiling.n);
  const double products = 3 * wgmmas * tiling.n / 2;
  // Between its products, a warpgroup waits for the last, adds it, and loads and splits its inputs.
  const double pauses = tiling.m / 64.0 * (450 + 2 * tiling.n);
  const double splitting = 280.0 * tiling.n / tiling.m;
  return std::max(products + 0.08 * pauses + splitting,
                  (products + pauses) / (tiling.warpgroups * tiling.blocks));
}

std::int64_t tile_count(const GemmTiling& tiling, const GemmProblem& problem) {
  return round_up(divide_up(problem.m.sample(), tiling.m), tiling.multicast ? 2 : 1) *
         divide_up(problem.n, tiling.n);
}

/// Nothing unless the cost model expects a gain.
std::optional<GemmTiling> with_stream_k(const GemmTiling& whole, const GemmProblem& problem,
                                        const gpu::StepRequest& request) {
  // The kernel multiplies this by two counts of workers, in 32 bits.
  constexpr std::int64_t most_k_tiles = 1 << 14;
  if (whole.blocks > 1 || problem.k_tiles() > most_k_tiles) return std::nullopt;
  // More sharers each multiply less, but the last one reads more.
  const double mainloop = static_cast<double>(problem.k_tiles()) * multiplying_clocks(whole, problem);
  GemmTiling shared = whole;
  shared.sharers = static_cast<int>(std::min(std::round(std::sqrt(mainloop / exchange_clocks(whole))),
                                             static_cast<double>(problem.k_tiles())));
  const bool gains = shared.sharers > 1 && estimated_microseconds(shared, problem, request) <
                                               0.97 * estimated_microseconds(whole, problem, request);
  return gains ? std::optional(shared) : std::nullopt;
}

}  // namespace

LastWave::LastWave(const GemmTiling& tiling, std::int64_t all_tiles, const gpu::Chip& chip)
    : tiles(tiling.sharers > 0 ? all_tiles % tiling.workers(chip) : 0),
      workers(std::clamp<std::int64_t>(tiles * tiling.sharers, 1, tiling.workers(chip))) {}

TileOrder::TileOrder(const GemmTiling& tiling, const GemmProblem& problem, std::int64_t m_tiles,
                     const gpu::Chip& chip) {
  // What stays in L2 beside all that streams through it. Each half of the cache holds its own copy.
  constexpr std::int64_t resident_bytes = 16 << 20;
  const std::int64_t rows = std::int64_t{tiling.m} * (tiling.multicast ? 2 : 1);
  const std::int64_t n_tiles = divide_up(problem.n, tiling.n);
  const std::int64_t line_bytes = problem.k_tiles() * problem.row_bytes;
  const std::int64_t workers = tiling.workers(chip);
  const auto square_band =
      static_cast<std::int64_t>(std::sqrt(static_cast<double>(divide_up(workers * tiling.n, rows))));
  const std::int64_t resident_band = resident_bytes / (rows * line_bytes);
  if (problem.n * line_bytes <= resident_bytes) {
    band = n_tiles <= 4 ? 1 : std::max<std::int64_t>(2048 / rows, 1);
    streams_weights = m_tiles * n_tiles <= workers || (n_tiles > 4 && m_tiles <= band) ? 1 : 0;
  } else {
    // Each band reads the weights again. If its inputs cannot stay either, each wave reads both, so waves
    // are whole rows of tiles or else squares.
    const bool takes_rows = resident_band < square_band && 2 * workers >= n_tiles * square_band;
    band = takes_rows ? 1 : divide_up(m_tiles, divide_up(m_tiles, std::max(resident_band, square_band)));
    streams_weights = 1;
  }
}

int GemmTiling::partials_bytes() const {
  return static_cast<int>(divide_up(4, splits)) * (splits - 1) * 16 * n * 4;
}

int GemmTiling::stages(const GemmProblem& problem, const gpu::Chip& chip) const {
  const int most_stages = tf32x3 ? 12 : 16;
  const int room = chip.shared_bytes_per_sm / blocks - block_overhead_bytes - partials_bytes() -
                   problem.column_cache_bytes(consumers(), n);
  return std::min(room / stage_bytes(problem.row_bytes), most_stages);
}

std::string GemmTiling::name() const {
  return text("hopper {}x{} w{}b{}{}{}{}{}{}{}", m, n, warpgroups, blocks, tf32x3 ? " 3xTF32" : "",
              pingpong_groups > 1 ? text(" ping-pong {}", pingpong_groups) : "",
              multicast ? " multicast" : "", splits > 1 ? text(" split-K {}", splits) : "",
              sharers > 0 ? " stream-K" : "", slices > 1 ? text(" in {} slices", slices) : "");
}

std::vector<GemmTiling> gemm_tilings(const GemmProblem& problem, bool tf32x3,
                                     const gpu::StepRequest& request) {
  const gpu::Chip& chip = request.chip;
  std::vector<GemmTiling> tilings;
  const auto add = [&](const GemmTiling& tiling) {
    tilings.push_back(tiling);
    if (const std::optional<GemmTiling> shared = with_stream_k(tiling, problem, request))
      tilings.push_back(*shared);
  };
  using Shapes = std::span<const GemmTiling>;
  for (GemmTiling tiling : tf32x3 ? Shapes(tf32x3_shapes) : Shapes(shapes)) {
    tiling.tf32x3 = tf32x3;
    const std::int64_t tiles = tile_count(tiling, problem);
    const bool is_smallest = tiling.m == 64 && tiling.n == 32;
    const bool is_mostly_empty =
        problem.n * 2 <= tiling.n || (tiling.m > 64 && problem.m.sample() * 2 <= tiling.m);
    if (is_mostly_empty && !is_smallest) continue;
    if (tiling.consumers() * tiling.blocks == 1 && (tiles > chip.sms || problem.k_tiles() < 16)) continue;
    // Three warpgroups serve to fill a few rounds of tiles evenly. Over many with a long K they draw more
    // power than wider tiles, which a short timing does not show.
    if (!tf32x3 && tiling.warpgroups == 3 && tiling.n == 128 && problem.k_tiles() >= 16 &&
        tiles > 4 * chip.sms)
      continue;
    add(tiling);
    add_sliced_tilings(tiling, problem, chip, tilings);

    if (!tf32x3 && tiling.blocks == 1 && tiling.n >= 96 && problem.m.sample() > 4 * tiling.m &&
        problem.k_tiles() >= 4) {
      GemmTiling paired = tiling;
      paired.multicast = true;
      add(paired);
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
  const std::int64_t tiles = tile_count(tiling, problem);
  const auto blocks = static_cast<double>(tiles * tiling.splits * tiling.slices);
  const double rounds = std::ceil(blocks / chip.sms);
  const LastWave last(tiling, tiles / tiling.cluster(), chip);
  const double last_share =
      last.tiles > 0 ? static_cast<double>(last.tiles) / static_cast<double>(last.workers) : 1;
  const double k_tiles = std::ceil(static_cast<double>(problem.k_tiles()) / tiling.splits / tiling.slices);

  const double multiplying = multiplying_clocks(tiling, problem);
  const double received = std::max((tiling.m + tiling.n) * problem.row_bytes / sm_intake,
                                   problem.window ? tiling.m * pixel_clocks : 0);
  const double fetched = (tiling.m + tiling.n / (tiling.multicast ? 2.0 : 1.0)) * problem.row_bytes * blocks /
                         (rounds - 1 + last_share) / chip_intake;
  // Split-K leaves room for few stages, which then wait for memory.
  const double stages = tiling.stages(problem, chip);
  const double waited = tiling.splits > 1 ? 2200 / stages * (1 - stages / k_tiles) : 0;
  const double mainloop =
      k_tiles * (std::max({multiplying, received, fetched, waited}) + 0.1 * std::min(multiplying, fetched));

  const double epilogue =
      tiling.slices > 1 ? exchange_clocks(tiling)
                        : 400 + epilogue_clocks(request.step.fused, tiling.m * tiling.n, tiling.warpgroups) +
                              extras_clocks(request.step, tiling.m * tiling.n, tiling.warpgroups);
  const bool overlaps = tiling.pingpong_groups > 1 || tiling.blocks > 1;
  const double each = overlaps ? std::max(mainloop, (mainloop + epilogue) / 2) : mainloop + epilogue;
  const double exchanges = last.tiles > 0 ? std::ceil(1 / last_share) * exchange_clocks(tiling) : 0;
  // Sharers read different parts of K, so they find less in L2. 3xTF32 has the time for that.
  const double last_mainloop = last_share * mainloop * (last.tiles > 0 && !tiling.tf32x3 ? 1.25 : 1);
  const double clocks = (rounds - 1) * each + last_mainloop + epilogue + exchanges +
                        split_k_clocks(tiling.n, tiling.splits, blocks, chip);
  // The slices' sums are written to L2, and read again.
  const double adding =
      tiling.slices > 1 ? static_cast<double>(problem.m.sample() * problem.n * tiling.slices) / 1e6 : 0;
  // A lone warpgroup's tiles are few, so the next kernel finds room as if an SM held two blocks.
  return adding + launch_and_run_microseconds(clocks, tiling.consumers() == 1 ? 2 : tiling.blocks, request);
}

}  // namespace ingot::cuda
