#pragma once

#include <string>
#include <vector>

#include "targets/gpu/providers/matrix/gemm.h"
#include "targets/gpu/providers/matrix/unit.h"

namespace ingot::gpu {

/// A configuration of kernels/matrix/tiled_gemm.cuh.
struct Tile {
  int rows = 0;
  int columns = 0;
  int depth = 0;
  int stages = 0;
  int waves_m = 1;
  int waves_n = 1;
  int waves_k = 1;
  /// How many blocks must fit a processor's registers.
  int blocks = 1;
  /// Whether the sums go without padding in shared memory, so that 128 by 128 of them fit in 64 KiB.
  bool packed_sums = false;

  int waves() const { return waves_m * waves_n * waves_k; }
  /// Large tiles are for products with tiles enough to fill the chip.
  bool may_split() const { return rows * columns <= 128 * 64; }
};

/// A tile, and choices that need no other compiled kernel.
struct Tiling {
  Tile tile;
  int splits = 1;
  /// If not 0, blocks take so much shared memory that only this many share a processor. A grid that starts
  /// while an earlier one runs goes wherever room appears, and so may crowd onto half of the processors.
  int most_resident = 0;
};

std::string to_string(const Tiling& tiling);

/// The tiles that can run this product on this chip; at least one.
std::vector<Tile> tiles_for(const Gemm& product, const Unit& unit, const Chip& chip);

/// For a block that walks `depth_tiles` stages.
int shared_bytes(const Tile& tile, const Gemm& product, std::int64_t depth_tiles);

}  // namespace ingot::gpu
