// The tile shapes of the portable GEMM for each kind of MMA, and which of them fit a GEMM's operands and a
// chip's registers and shared memory. Large tiles reuse the most; small ones fill the SMs, and divide K among
// their waves.
#include "targets/gpu/providers/matrix/tiles.h"

#include <algorithm>
#include <bit>

#include "base/check.h"

namespace ingot::gpu {
namespace {

// Every tile is compiled once for each epilogue that it meets, so these lists stay short.
// clang-format off
/// K is in bytes here.
constexpr GemmTile mma_tiles[] = {
    // m, n, k, stages, waves (m, n, k), blocks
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
/// Both parts of each fragment take registers, and the products take long enough for smaller tiles.
constexpr GemmTile tf32x3_tiles[] = {
    {128, 128, 128, 3, 2, 4, 1, 1},
    {128,  64, 128, 3, 2, 2, 1, 2},
    { 64,  64, 128, 3, 2, 2, 1, 3},
    {128,  32,  64, 4, 4, 1, 1, 3},
    { 32,  32, 256, 4, 1, 1, 4, 3},
    { 32,  16, 512, 4, 1, 1, 8, 2},
    { 16,  64, 256, 4, 1, 2, 2, 3},
};
/// A wave takes at least 128 bytes of K from a stage here, and 64 on WMMA.
constexpr GemmTile mfma_tiles[] = {
    {256, 256, 128, 2, 4, 2, 1, 1},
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
/// For waves in ping-pong. Without direct loads, two stages must fit 64 KiB.
constexpr GemmTile direct_tiles[] = {
    {256, 256, 128, 2, 4, 2, 1, 1},
    {256, 128, 128, 3, 4, 2, 1, 1},
};
constexpr GemmTile ping_pong_tiles[] = {
    {256, 256,  64, 2, 4, 2, 1, 1},
};
constexpr GemmTile wmma_tiles[] = {
    {128, 128,  64, 2, 2, 4, 1, 2},
    {128,  64,  64, 2, 2, 2, 1, 4},
    { 64, 128,  64, 2, 2, 2, 1, 4},
    {128,  32,  64, 2, 4, 1, 1, 6},
    { 64,  64, 128, 2, 2, 2, 1, 4},
    { 64,  32, 128, 2, 2, 1, 2, 5},
    { 32,  32, 256, 2, 1, 1, 4, 4},
    { 16,  64, 128, 2, 1, 2, 2, 6},
};
constexpr GemmTile simt_tiles[] = {
    {128, 128, 16, 3, 2, 4, 1, 1},
    {128,  64, 16, 3, 2, 2, 1, 2},
    { 64,  64, 16, 4, 2, 2, 1, 3},
    { 64,  16, 32, 3, 2, 1, 2, 4},
    { 32,  32, 32, 3, 1, 1, 4, 3},
    { 16,  64, 32, 3, 1, 2, 2, 4},
};
// clang-format on

std::span<const GemmTile> tiles_of(TensorCores kind) {
  if (kind == TensorCores::mma_sync) return mma_tiles;
  if (kind == TensorCores::mfma) return mfma_tiles;
  if (kind == TensorCores::wmma) return wmma_tiles;
  return simt_tiles;
}

int copies_per_thread(const Operand& operand, int extent, const GemmTile& tile, int threads) {
  return extent * tile.k / (operand.width * threads);
}

bool can_load(const Operand& operand, int extent, const GemmTile& tile, int threads) {
  // More would take long to compile, and too many registers. im2col and gathered rows keep a position for
  // each copy, and encoded weights keep their codes.
  const int most_copies = operand.kind == Operand::Kind::strided ? 32 : operand.encoding ? 8 : 16;
  const int line = operand.k_major ? tile.k : extent;
  return std::has_single_bit(static_cast<unsigned>(line)) && line / operand.width <= threads &&
         copies_per_thread(operand, extent, tile, threads) <= most_copies;
}

int stage_bytes(const GemmTile& tile, const Gemm& gemm) {
  return (tile.m + tile.n) * tile.k * static_cast<int>(size_of(gemm.a.dtype));
}

int accumulator_bytes(const GemmTile& tile, const Gemm& gemm) {
  const int rows = tile.in_rounds ? tile.m / tile.waves_m : tile.m;
  return tile.waves_k * rows * (tile.n + (tile.packed_accumulators ? 0 : 8)) *
         static_cast<int>(size_of(accumulator_type(gemm.a.dtype)));
}

/// Sizes a tile's shared memory so that each of an SM's four SIMDs has two waves, of which one can multiply
/// while the other waits.
void make_room_for_eight_waves(GemmTile& tile, const Gemm& gemm, const Chip& chip) {
  const int room = std::min(chip.shared_bytes_per_block, chip.shared_bytes_per_sm * tile.waves() / 8);
  tile.fills_every_stage = true;
  tile.in_rounds = !tile.may_split() || (tile.waves_k == 1 && accumulator_bytes(tile, gemm) > room);
  tile.packed_accumulators = tile.in_rounds;
  if (2 * stage_bytes(tile, gemm) > room && !tile.ping_pong) tile.stages = 1;
}

/// What a thread of kernels/matrix/amd_mainloop.cuh holds, apart from addresses, on MFMA.
int mfma_registers(const GemmTile& tile, const Gemm& gemm, const Chip& chip) {
  const int threads = tile.waves() * chip.wave_size;
  const auto of_operand = [&](const Operand& operand, int extent, int waves) {
    // f8f6f4's fragments are twice as long, and unsigned bytes need totals to correct their sums.
    const bool is_long = is_float(operand.dtype) && size_of(operand.dtype) == 1 && !chip.fp8_is_fnuz;
    const bool has_totals = gemm.a.dtype == DType::u8 || gemm.b.dtype == DType::u8;
    const int fragment = extent / waves / 16 * (is_long || has_totals ? 8 : 4);
    const int copy =
        tile.direct ? 0 : std::max(1, operand.width * static_cast<int>(size_of(operand.dtype)) / 4);
    const int place = operand.kind == Operand::Kind::im2col ? operand.view.rank() - 1
                      : operand.buffered                    ? 1
                                                            : 2;
    const int transposing = !operand.k_major && size_of(operand.dtype) == 1 ? 8 : 0;
    return fragment + transposing + copies_per_thread(operand, extent, tile, threads) * (copy + place);
  };
  return tile.m * tile.n * tile.waves_k / threads + of_operand(gemm.a, tile.m, tile.waves_m) +
         of_operand(gemm.b, tile.n, tile.waves_n);
}

/// Whether buffer loads bring it 16 bytes at a time.
bool has_wide_buffer_loads(const Operand& operand) {
  const bool is_plain = operand.kind == Operand::Kind::strided || operand.kind == Operand::Kind::im2col;
  return is_plain && operand.buffered && operand.width == full_width(operand.dtype);
}

std::span<const GemmTile> tiles_in_ping_pong(const Gemm& gemm, const Mma& mma, const Chip& chip) {
  if (mma.kind != TensorCores::mfma || !has_wide_buffer_loads(gemm.a) || !has_wide_buffer_loads(gemm.b))
    return {};
  // With more shared memory, the other mainloop has two stages of the largest tile.
  if (!chip.direct_loads)
    return chip.shared_bytes_per_sm > 64 << 10 ? std::span<const GemmTile>() : ping_pong_tiles;
  // Reads transpose only 16-bit elements.
  const bool is_readable = size_of(gemm.a.dtype) == 2 || (gemm.a.k_major && gemm.b.k_major);
  return is_readable ? direct_tiles : std::span<const GemmTile>();
}

}  // namespace

std::string to_string(const GemmTiling& tiling) {
  const GemmTile& tile = tiling.tile;
  return text("{}x{}x{} in {} stage{} on {} waves{}{}{}", tile.m, tile.n, tile.k, tile.stages,
              tile.stages > 1 ? "s" : "", tile.waves(), tile.ping_pong ? " in ping-pong" : "",
              tiling.splits > 1 ? text(", split-K {}", tiling.splits) : "",
              tiling.most_resident > 0 ? ", spread" : "");
}

int shared_bytes(const GemmTile& tile, const Gemm& gemm, std::int64_t k_tiles) {
  const auto stages =
      tile.fills_every_stage ? tile.stages : static_cast<int>(std::min<std::int64_t>(tile.stages, k_tiles));
  return std::max(stages * stage_bytes(tile, gemm), accumulator_bytes(tile, gemm));
}

std::vector<GemmTile> tiles_for(const Gemm& gemm, const Mma& mma, const Chip& chip) {
  const bool on_tensor_cores = mma.kind != TensorCores::none;
  const int element_bytes = static_cast<int>(size_of(gemm.a.dtype));
  std::vector<GemmTile> tiles;
  const auto offer = [&](GemmTile tile) {
    if (!chip.async_copies && !tile.ping_pong) {
      // A third stage is in registers.
      tile.stages = 2;
      tile.packed_accumulators = !tile.may_split();
      // That leaves the SIMT MMA room for 32 accumulators in a thread.
      if (!on_tensor_cores && tile.m * tile.n > 32 * tile.waves() * chip.wave_size) tile.waves_m *= 2;
    }
    if (mma.has_mainloop()) make_room_for_eight_waves(tile, gemm, chip);
    constexpr int most_registers = 216;
    if (mma.kind == TensorCores::mfma && mfma_registers(tile, gemm, chip) > most_registers) return;
    const int threads = tile.waves() * chip.wave_size;
    const int register_bytes =
        tile.m * tile.n * tile.waves_k * static_cast<int>(size_of(accumulator_type(gemm.a.dtype)));
    if (can_load(gemm.a, tile.m, tile, threads) && can_load(gemm.b, tile.n, tile, threads) &&
        register_bytes / threads <= (on_tensor_cores ? 512 : 256) &&
        shared_bytes(tile, gemm, tile.stages) <= chip.shared_bytes_per_block) {
      tiles.push_back(tile);
    }
  };
  for (GemmTile tile : mma.tf32x3 ? tf32x3_tiles : tiles_of(mma.kind)) {
    if (on_tensor_cores) tile.k /= element_bytes;
    if (element_bytes == 8 || gemm.b.encoding) tile.blocks = (tile.blocks + 1) / 2;
    offer(tile);
  }
  for (GemmTile tile : tiles_in_ping_pong(gemm, mma, chip)) {
    tile.k /= element_bytes;
    tile.ping_pong = true;
    tile.direct = chip.direct_loads;
    offer(tile);
  }
  if (on_tensor_cores && std::min(gemm.a.width, gemm.b.width) * element_bytes < 16) {
    // Narrow loads are many, so they need a tile with a short K. This one suits any.
    offer({64, 64, 2 * mma.step_bytes() / element_bytes, 3, 2, 4, 1, 2});
  }
  INGOT_CHECK(!tiles.empty());
  return tiles;
}

}  // namespace ingot::gpu
