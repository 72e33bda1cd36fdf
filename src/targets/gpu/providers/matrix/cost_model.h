#pragma once

#include "targets/gpu/providers/matrix/tiles.h"

namespace ingot::gpu {

/// Estimates the time of one tiled GEMM, at the samples.
class CostModel {
 public:
  /// `epilogue_bytes` is the memory that the epilogue moves for each result.
  CostModel(const Gemm& gemm, const Mma& mma, const Chip& chip, double epilogue_bytes);

  double microseconds(const GemmTiling& tiling) const;
  /// How many blocks an SM has room for.
  int resident(const GemmTiling& tiling) const;

 private:
  std::int64_t k_tiles(const GemmTiling& tiling) const;
  /// How long one stage of one block occupies its SM.
  double stage_microseconds(const GemmTile& tile) const;
  /// How many blocks the busiest SM runs.
  double queued_blocks(const GemmTiling& tiling) const;

  const Gemm& gemm_;
  Mma mma_;
  const Chip& chip_;
  double epilogue_bytes_;
  /// The least time that memory allows.
  double memory_microseconds_;
};

}  // namespace ingot::gpu
