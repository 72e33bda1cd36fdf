// An analytic model of the tiled GEMM's time. It follows the busiest SM through its blocks' mainloops,
// epilogues and split-K reductions, and overlaps that with the memory roofline. It picks the candidates that
// the tuner times, and decides alone where nothing can be timed.
#include "targets/gpu/providers/matrix/cost_model.h"

#include <algorithm>
#include <cmath>

#include "base/check.h"

namespace ingot::gpu {
namespace {

// One SM's figures, in bytes and microseconds, fitted to timings on an H100.
constexpr double shared_rate = 270e3;
constexpr double fetch_rate = 76e3;
/// Finding where a window's taps fall, for the bytes that they load.
constexpr double window_rate = 500e3;
constexpr double store_rate = 30e3;
constexpr double load_latency = 0.5;
/// A barrier, and the wait for the first operands after it.
constexpr double stage_latency = 0.06;
/// The work before a block's first load, and after its last MMA.
constexpr double block_latency = 0.3;
/// A store, an atomic and a load, one after another.
constexpr double split_latency = 1.2;
/// What a block loses by not starting until the one before it has left.
constexpr double spread_latency = 0.8;
/// The part of an SM's spare room that the busiest one fills under PDL.
constexpr double crowding = 0.7;

double count(const Dim& size, std::int64_t part = 1) {
  return static_cast<double>(divide_up(size.sample(), part));
}

double bytes_of(const View& view) {
  return count(distinct_elements(view)) * static_cast<double>(size_of(view.dtype));
}

/// Two costs that overlap, though never perfectly.
double overlapped(double a, double b) { return std::pow(std::pow(a, 5) + std::pow(b, 5), 0.2); }

}  // namespace

CostModel::CostModel(const Gemm& gemm, const Mma& mma, const Chip& chip, double epilogue_bytes)
    : gemm_(gemm), mma_(mma), chip_(chip), epilogue_bytes_(epilogue_bytes) {
  const double results = count(gemm.batches) * count(gemm.m) * count(gemm.n);
  const double bytes = bytes_of(gemm.a.view) + bytes_of(gemm.b.view) + results * epilogue_bytes;
  memory_microseconds_ = bytes / (chip.bytes_per_second * 1e-6);
}

std::int64_t CostModel::k_tiles(const GemmTiling& tiling) const {
  return divide_up(divide_up(gemm_.k.sample(), tiling.tile.k), tiling.splits);
}

int CostModel::resident(const GemmTiling& tiling) const {
  if (tiling.most_resident > 0) return tiling.most_resident;
  return resident_blocks(chip_, shared_bytes(tiling.tile, gemm_, k_tiles(tiling)), tiling.tile.blocks);
}

double CostModel::stage_microseconds(const GemmTile& tile) const {
  const auto element_bytes = static_cast<double>(size_of(gemm_.a.dtype));
  const double line_bytes = tile.k * element_bytes;
  const auto fetched = [&](const Operand& operand, int extent, const Dim& size) {
    const double narrowness = operand.encoding ? 1 : 16 / (operand.width * element_bytes);
    return std::min<double>(extent, count(size)) * line_bytes * std::sqrt(narrowness);
  };
  const double fetching =
      (fetched(gemm_.a, tile.m, gemm_.m) + fetched(gemm_.b, tile.n, gemm_.n)) / fetch_rate;
  // Loading fragments does not overlap the tensor cores' work, as measured, and nor does arithmetic on
  // addresses.
  const double multiplying = 2.0 * tile.m * tile.n * tile.k / mma_.flops_per_microsecond;
  const double sharing = (tile.m * tile.waves_n + tile.n * tile.waves_m) * line_bytes / shared_rate;
  const double locating = gemm_.a.kind == Operand::Kind::im2col ? tile.m * line_bytes / window_rate : 0;
  const double dequantizing = gemm_.b.encoding ? tile.n * line_bytes / fetch_rate : 0;
  // Waves in ping-pong do overlap them.
  if (tile.ping_pong) return overlapped(overlapped(multiplying, sharing + locating), fetching);
  return overlapped(multiplying + sharing + locating + dequantizing, fetching);
}

double CostModel::queued_blocks(const GemmTiling& tiling) const {
  const GemmTile& tile = tiling.tile;
  const double blocks =
      count(gemm_.batches) * count(gemm_.m, tile.m) * count(gemm_.n, tile.n) * tiling.splits;
  const double average = blocks / chip_.sms;
  const double even = std::ceil(average);
  const double room = resident(tiling);
  if (!chip_.pdl || even >= room) return even;
  return even + crowding * std::min(room - even, average);
}

double CostModel::microseconds(const GemmTiling& tiling) const {
  const GemmTile& tile = tiling.tile;
  const double queued = queued_blocks(tiling);
  const double together = std::min<double>(queued, resident(tiling));
  const auto stages = static_cast<double>(k_tiles(tiling));
  const double stage = stage_microseconds(tile);
  const double results = std::min<double>(tile.m, count(gemm_.m)) * std::min<double>(tile.n, count(gemm_.n));
  const double leaving = 8.0 * tile.m * tile.n * tile.waves_k / shared_rate +
                         results * (tiling.splits > 1 ? 4 : epilogue_bytes_) / store_rate;
  const double occupied = queued * (stages * stage + leaving);
  // Blocks that run together fill each other's stalls.
  const double stalls = load_latency + block_latency +
                        stages * std::max(stage_latency / together,
                                          load_latency / std::max(tile.stages - 1, 1) - stage * together);
  const double stalled = stalls * (1 + (queued / together - 1) / together);
  const double reducing = tiling.splits > 1 ? split_latency + results * 4 * tiling.splits / fetch_rate +
                                                  results * epilogue_bytes_ / store_rate
                                            : 0;
  const double spreading = tiling.most_resident > 0 ? spread_latency : 0;
  return launch_microseconds + spreading + overlapped(occupied + stalled + reducing, memory_microseconds_);
}

}  // namespace ingot::gpu
