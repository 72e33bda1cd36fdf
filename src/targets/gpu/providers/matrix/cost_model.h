#pragma once

#include "targets/gpu/providers/matrix/tiles.h"

namespace ingot::gpu {

/// Estimates the time of one tiled product, at the samples.
class CostModel {
 public:
  /// `epilogue_bytes` is the memory that the epilogue moves for each result.
  CostModel(const Gemm& product, const Unit& unit, const Chip& chip, double epilogue_bytes);

  double microseconds(const Tiling& tiling) const;
  /// How many blocks a processor has room for.
  int resident(const Tiling& tiling) const;

 private:
  std::int64_t depth_tiles(const Tiling& tiling) const;
  /// How long one stage of one block occupies its processor.
  double stage_microseconds(const Tile& tile) const;
  /// How many blocks the busiest processor runs.
  double queued_blocks(const Tiling& tiling) const;

  const Gemm& product_;
  Unit unit_;
  const Chip& chip_;
  double epilogue_bytes_;
  /// The least time that memory allows.
  double memory_microseconds_;
};

}  // namespace ingot::gpu
