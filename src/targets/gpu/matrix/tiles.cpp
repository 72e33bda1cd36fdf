#include "targets/gpu/matrix/tiles.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "base/check.h"

namespace ingot::gpu {
namespace {

// Every tile is compiled once for each epilogue that it meets, so these lists stay short.
// clang-format off
/// The depth is in bytes here.
constexpr Tile mma_tiles[] = {
    // rows, columns, depth, stages, waves (m, n, k), blocks
    {128, 256, 128, 3, 2, 4, 1, 1},
    {128, 256, 128, 4, 2, 4, 1, 1},
    {256, 128, 128, 3, 4, 2, 1, 1},
    {128, 192, 128, 4, 2, 4, 1, 1},
    {128, 128, 128, 3, 2, 2, 1, 2},
    {128, 128, 128, 3, 2, 4, 1, 2},
    {128, 128,  64, 4, 2, 2, 1, 2},
    {256,  64,  64, 4, 4, 1, 1, 2},
    {128,  64, 128, 3, 2, 2, 1, 3},
    {128,  64,  64, 4, 2, 2, 1, 4},
    { 64, 128, 128, 3, 2, 2, 1, 3},
    {128,  32,  64, 4, 4, 1, 1, 5},
    { 64,  64, 128, 4, 2, 2, 1, 3},
    { 64,  64, 256, 3, 2, 2, 2, 2},
    { 64,  32, 256, 4, 2, 1, 4, 2},
    { 32,  64, 256, 4, 1, 2, 4, 2},
    { 32,  32, 256, 5, 1, 1, 4, 3},
    { 32,  32, 512, 3, 1, 1, 8, 2},
    { 32,  16, 512, 4, 1, 1, 8, 2},
    { 16,  32, 512, 4, 1, 1, 8, 2},
    { 16,  64, 256, 4, 1, 2, 2, 3},
};
constexpr Tile fma_tiles[] = {
    {128, 128, 16, 3, 2, 4, 1, 1},
    {128,  64, 16, 3, 2, 2, 1, 2},
    { 64,  64, 16, 4, 2, 2, 1, 3},
    { 64,  16, 32, 3, 2, 1, 2, 4},
    { 32,  32, 32, 3, 1, 1, 4, 3},
    { 16,  64, 32, 3, 1, 2, 2, 4},
};
// clang-format on

// One processor's figures, measured on an H100; the ratios between them hold well enough on other chips.
constexpr double shared_bytes_per_microsecond = 200e3;
constexpr double fetched_bytes_per_microsecond = 80e3;
constexpr double load_latency = 0.55;
/// The cache's bandwidth, as a multiple of memory's.
constexpr double cache_speedup = 2.2;
/// A barrier, and the wait for the first operands after it.
constexpr double stage_latency = 0.04;
constexpr double epilogue_latency = 0.4;
/// A fence, an atomic and a load, one after another.
constexpr double split_latency = 1.4;

int copies_per_thread(const Operand& operand, int extent, const Tile& tile, int threads) {
  return extent * tile.depth / (operand.width * threads);
}

bool can_load(const Operand& operand, int extent, const Tile& tile, int threads) {
  // More would take long to compile, and too many registers. A window keeps a position for each copy, and
  // 4-bit weights keep their codes.
  const int most_copies = operand.kind == Operand::Kind::strided    ? 32
                          : operand.kind == Operand::Kind::windowed ? 16
                                                                    : 8;
  const int line = operand.depth_fastest ? tile.depth : extent;
  return std::has_single_bit(static_cast<unsigned>(line)) && line / operand.width <= threads &&
         copies_per_thread(operand, extent, tile, threads) <= most_copies;
}

int stage_bytes(const Tile& tile, const Product& product) {
  return (tile.rows + tile.columns) * tile.depth * static_cast<int>(size_of(product.a.dtype));
}

}  // namespace

std::string to_string(const Tile& tile) {
  return text("{}x{}x{} in {} stages on {} waves", tile.rows, tile.columns, tile.depth, tile.stages,
              tile.waves());
}

int shared_bytes(const Tile& tile, const Product& product, std::int64_t depth_tiles) {
  const int ring =
      static_cast<int>(std::min<std::int64_t>(tile.stages, depth_tiles)) * stage_bytes(tile, product);
  const int sums = tile.waves_k * tile.rows * (tile.columns + 8);
  return std::max(ring, sums * static_cast<int>(size_of(sum_type(product.a.dtype))));
}

std::vector<Tile> tiles_for(const Product& product, const Unit& unit, const Chip& chip) {
  const bool mma = unit.kind == MatrixUnit::mma_sync;
  const int element_bytes = static_cast<int>(size_of(product.a.dtype));
  std::vector<Tile> tiles;
  const auto offer = [&](const Tile& tile) {
    const int threads = tile.waves() * chip.wave_size;
    const int sum_bytes =
        tile.rows * tile.columns * tile.waves_k * static_cast<int>(size_of(sum_type(product.a.dtype)));
    if (can_load(product.a, tile.rows, tile, threads) && can_load(product.b, tile.columns, tile, threads) &&
        sum_bytes / threads <= (mma ? 512 : 256) &&
        shared_bytes(tile, product, tile.stages) <= chip.shared_bytes_per_block) {
      tiles.push_back(tile);
    }
  };
  for (Tile tile : mma ? std::span<const Tile>(mma_tiles) : std::span<const Tile>(fma_tiles)) {
    if (mma) tile.depth /= element_bytes;
    if (element_bytes == 8 || product.b.kind == Operand::Kind::four_bit) tile.blocks = (tile.blocks + 1) / 2;
    offer(tile);
  }
  if (mma && std::min(product.a.width, product.b.width) * element_bytes < 16) {
    // Narrow loads are many, so they need a shallow tile. This one suits any.
    offer({64, 64, 64 / element_bytes, 3, 2, 4, 1, 2});
  }
  INGOT_CHECK(!tiles.empty());
  return tiles;
}

double tiled_microseconds(const Tile& tile, int splits, const Product& product, const Unit& unit,
                          const Chip& chip, double epilogue_bytes) {
  const auto count = [](const Dim& size, std::int64_t part) {
    return static_cast<double>(divide_up(size.sample(), part));
  };
  const double results = count(product.batches, 1) * count(product.rows, 1) * count(product.columns, 1);
  const double blocks = count(product.batches, 1) * count(product.rows, tile.rows) *
                        count(product.columns, tile.columns) * splits;
  const std::int64_t depth_tiles = divide_up(divide_up(product.depth.sample(), tile.depth), splits);
  const double busy_processors = std::min<double>(blocks, chip.processors);
  const double queued = std::ceil(blocks / chip.processors);
  const double resident =
      std::min<double>(queued, resident_blocks(chip, shared_bytes(tile, product, depth_tiles), tile.blocks));

  // One stage of one block occupies the matrix unit, shared memory and the path from the cache.
  const auto element_bytes = static_cast<double>(size_of(product.a.dtype));
  const double memory_rate = chip.bytes_per_second * 1e-6;
  const double fetch_rate =
      std::min(fetched_bytes_per_microsecond, cache_speedup * memory_rate / busy_processors);
  const auto fetched = [&](const Operand& operand, int extent, const Dim& size) {
    const double narrowness =
        operand.kind == Operand::Kind::four_bit ? 1 : 16 / (operand.width * element_bytes);
    return std::min<double>(extent, count(size, 1)) * tile.depth * element_bytes * std::sqrt(narrowness);
  };
  const double arithmetic = 2.0 * tile.rows * tile.columns * tile.depth / unit.flops_per_microsecond;
  const double sharing = (tile.rows * (tile.waves_n + 1) + tile.columns * (tile.waves_m + 1)) * tile.depth *
                         element_bytes / shared_bytes_per_microsecond;
  const double fetching =
      (fetched(product.a, tile.rows, product.rows) + fetched(product.b, tile.columns, product.columns)) /
      fetch_rate;
  // They overlap, but never perfectly.
  const double stage = std::cbrt(std::pow(arithmetic, 3) + std::pow(sharing, 3) + std::pow(fetching, 3));

  const double tile_results = std::min(results, 1.0 * tile.rows * tile.columns);
  const double leaving = 8.0 * tile.rows * tile.columns * tile.waves_k / shared_bytes_per_microsecond +
                         tile_results * (splits > 1 ? 4 : epilogue_bytes) / fetch_rate;
  const auto stages = static_cast<double>(depth_tiles);
  const double occupied = queued * (stages * stage + leaving);
  const double stalls = load_latency + epilogue_latency +
                        stages * std::max(stage_latency, load_latency / (tile.stages - 1) - stage * resident);
  const double joining =
      splits > 1 ? split_latency + tile_results * (4 * splits + epilogue_bytes) / fetch_rate : 0;
  const double on_chip = occupied + stalls * (1 + (std::ceil(queued / resident) - 1) / resident) + joining;

  const auto bytes_of = [](const View& view) {
    return static_cast<double>(distinct_elements(view).sample()) * static_cast<double>(size_of(view.dtype));
  };
  const double in_memory =
      (bytes_of(product.a.view) + bytes_of(product.b.view) + results * epilogue_bytes) / memory_rate;
  return launch_microseconds + std::hypot(on_chip, 0.5 * in_memory) + std::max(0.0, in_memory - on_chip);
}

}  // namespace ingot::gpu
