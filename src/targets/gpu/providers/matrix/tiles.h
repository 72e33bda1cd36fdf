#pragma once

#include <string>
#include <vector>

#include "targets/gpu/providers/matrix/gemm.h"
#include "targets/gpu/providers/matrix/mma.h"

namespace ingot::gpu {

/// A configuration of kernels/matrix/tiled_gemm.cuh.
struct GemmTile {
  int m = 0;
  int n = 0;
  int k = 0;
  int stages = 0;
  int waves_m = 1;
  int waves_n = 1;
  int waves_k = 1;
  /// How many blocks must fit an SM's registers.
  int blocks = 1;
  /// Whether the accumulators go without padding in shared memory, so that 128 by 128 of them fit in 64 KiB.
  bool packed_accumulators = false;
  /// Whether they pass through shared memory one row of waves at a time.
  bool in_rounds = false;
  /// Whether the mainloop writes to every stage, however short K is.
  bool fills_every_stage = false;
  /// Whether two teams of waves take turns at multiplying, and whether their loads pass through no registers.
  bool ping_pong = false;
  bool direct = false;

  int waves() const { return waves_m * waves_n * waves_k; }
  /// Whether split-K is compiled in. Large tiles are for GEMMs with tiles enough to fill the chip.
  bool may_split() const { return m * n <= 128 * 64 && !in_rounds; }
};

/// A tile, and choices that need no other compiled kernel.
struct GemmTiling {
  GemmTile tile;
  int splits = 1;
  /// If not 0, blocks take so much shared memory that only this many share an SM. Under PDL a grid starts
  /// while an earlier one runs and goes wherever room appears, and so may crowd onto half of the SMs.
  int most_resident = 0;
};

std::string to_string(const GemmTiling& tiling);

/// The tiles that can run this GEMM on this chip; at least one.
std::vector<GemmTile> tiles_for(const Gemm& gemm, const Mma& mma, const Chip& chip);

/// For a block whose mainloop has `k_tiles` iterations.
int shared_bytes(const GemmTile& tile, const Gemm& gemm, std::int64_t k_tiles);

}  // namespace ingot::gpu
