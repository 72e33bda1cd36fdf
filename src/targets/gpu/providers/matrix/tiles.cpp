#include "targets/gpu/providers/matrix/tiles.h"

#include <algorithm>
#include <bit>

#include "base/check.h"

namespace ingot::gpu {
namespace {

// Every tile is compiled once for each epilogue that it meets, so these lists stay short.
// clang-format off
/// The depth is in bytes here.
constexpr Tile mma_tiles[] = {
    // rows, columns, depth, stages, waves (m, n, k), blocks
    {128, 256, 128, 3, 2, 4, 1, 1},
    {256, 128, 128, 3, 4, 2, 1, 1},
    {128, 192, 128, 3, 2, 4, 1, 1},
    {128, 128, 128, 3, 2, 2, 1, 2},
    {128, 128,  64, 4, 2, 2, 1, 2},
    {256,  64,  64, 4, 4, 1, 1, 2},
    {128,  64, 128, 3, 2, 2, 1, 3},
    { 64, 128, 128, 3, 2, 2, 1, 3},
    {256,  32,  64, 3, 4, 1, 1, 3},
    {128,  32,  64, 4, 4, 1, 1, 5},
    { 64,  64, 128, 4, 2, 2, 1, 4},
    { 64,  64, 256, 3, 2, 2, 2, 2},
    { 64,  32, 256, 4, 2, 1, 4, 2},
    { 32,  64, 256, 4, 1, 2, 4, 2},
    { 32,  32, 256, 5, 1, 1, 4, 3},
    { 32,  16, 512, 4, 1, 1, 8, 2},
    { 16,  32, 512, 4, 1, 1, 8, 2},
    { 16,  64, 256, 4, 1, 2, 2, 3},
};
/// A wave takes at least 128 bytes of depth from a stage here, and 64 on wmma.
constexpr Tile mfma_tiles[] = {
    {256, 128, 128, 2, 4, 2, 1, 1},
    {128, 128, 128, 2, 2, 2, 1, 2},
    {128, 128, 128, 2, 2, 4, 1, 1},
    {128,  64, 128, 2, 2, 2, 1, 3},
    { 64, 128, 128, 2, 2, 2, 1, 3},
    {128,  32, 128, 2, 4, 1, 1, 4},
    { 64,  64, 128, 2, 2, 2, 1, 4},
    { 64,  32, 256, 2, 2, 1, 2, 3},
    { 32,  64, 256, 2, 1, 2, 2, 3},
    { 32,  32, 256, 2, 2, 1, 2, 4},
    { 32,  16, 512, 2, 1, 1, 4, 3},
    { 16,  32, 512, 2, 1, 1, 4, 3},
};
constexpr Tile wmma_tiles[] = {
    {128, 128,  64, 2, 2, 4, 1, 2},
    {128,  64,  64, 2, 2, 2, 1, 4},
    { 64, 128,  64, 2, 2, 2, 1, 4},
    {128,  32,  64, 2, 4, 1, 1, 6},
    { 64,  64, 128, 2, 2, 2, 1, 4},
    { 64,  32, 128, 2, 2, 1, 2, 5},
    { 32,  32, 256, 2, 1, 1, 4, 4},
    { 16,  64, 128, 2, 1, 2, 2, 6},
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

std::span<const Tile> tiles_of(TensorCores unit) {
  if (unit == TensorCores::mma_sync) return mma_tiles;
  if (unit == TensorCores::mfma) return mfma_tiles;
  if (unit == TensorCores::wmma) return wmma_tiles;
  return fma_tiles;
}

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

int stage_bytes(const Tile& tile, const Gemm& product) {
  return (tile.rows + tile.columns) * tile.depth * static_cast<int>(size_of(product.a.dtype));
}

}  // namespace

std::string to_string(const Tiling& tiling) {
  const Tile& tile = tiling.tile;
  return text("{}x{}x{} in {} stages on {} waves{}{}", tile.rows, tile.columns, tile.depth, tile.stages,
              tile.waves(), tiling.splits > 1 ? text(", split {}", tiling.splits) : "",
              tiling.most_resident > 0 ? ", spread" : "");
}

int shared_bytes(const Tile& tile, const Gemm& product, std::int64_t depth_tiles) {
  const int ring =
      static_cast<int>(std::min<std::int64_t>(tile.stages, depth_tiles)) * stage_bytes(tile, product);
  const int sums = tile.waves_k * tile.rows * (tile.columns + (tile.packed_sums ? 0 : 8));
  return std::max(ring, sums * static_cast<int>(size_of(sum_type(product.a.dtype))));
}

std::vector<Tile> tiles_for(const Gemm& product, const Unit& unit, const Chip& chip) {
  const bool mma = unit.kind != TensorCores::none;
  const int element_bytes = static_cast<int>(size_of(product.a.dtype));
  std::vector<Tile> tiles;
  const auto offer = [&](Tile tile) {
    if (!chip.async_copies) {
      // A third stage is in registers.
      tile.stages = 2;
      tile.packed_sums = !tile.may_split();
      // That leaves plain arithmetic room for 32 sums in a thread.
      if (!mma && tile.rows * tile.columns > 32 * tile.waves() * chip.wave_size) tile.waves_m *= 2;
    }
    const int threads = tile.waves() * chip.wave_size;
    const int sum_bytes =
        tile.rows * tile.columns * tile.waves_k * static_cast<int>(size_of(sum_type(product.a.dtype)));
    if (can_load(product.a, tile.rows, tile, threads) && can_load(product.b, tile.columns, tile, threads) &&
        sum_bytes / threads <= (mma ? 512 : 256) &&
        shared_bytes(tile, product, tile.stages) <= chip.shared_bytes_per_block) {
      tiles.push_back(tile);
    }
  };
  for (Tile tile : tiles_of(unit.kind)) {
    if (mma) tile.depth /= element_bytes;
    if (element_bytes == 8 || product.b.kind == Operand::Kind::four_bit) tile.blocks = (tile.blocks + 1) / 2;
    offer(tile);
  }
  if (mma && std::min(product.a.width, product.b.width) * element_bytes < 16) {
    // Narrow loads are many, so they need a shallow tile. This one suits any.
    offer({64, 64, 2 * unit.step_bytes() / element_bytes, 3, 2, 4, 1, 2});
  }
  INGOT_CHECK(!tiles.empty());
  return tiles;
}

}  // namespace ingot::gpu
