#pragma once

#include <cstdint>
#include <optional>

#include "schedule/schedule.h"
#include "targets/gpu/device/chip.h"

namespace ingot::gpu {

/// The MMA of kernels/conv/fragments.cuh on one chip. Its members have the same names there.
struct SlabMma {
  enum class RowsIn : std::uint8_t { shared_memory, registers };

  /// Nothing for a chip without tensor cores.
  static std::optional<SlabMma> of(const Chip& chip);

  int lane_rows() const { return 16 * row_lanes / wave_size; }
  int lane_columns() const { return columns / row_lanes; }
  /// The K of a step whose rows are in registers.
  int held_bytes() const { return 16 * row_lanes; }
  bool takes_weights(DType type) const { return type != DType::u8 || kind != TensorCores::mfma; }

  /// Adds weights [blocks, n, k] as [blocks, steps of K, n / columns, fragment], padded with zeros to whole
  /// steps, and to whole groups of runs of `run` columns.
  View add_fragments(Schedule& schedule, const Weight& weights, int run, RowsIn rows) const;

  TensorCores kind = TensorCores::mma_sync;
  int wave_size = 32;
  int row_lanes = 4;
  int columns = 8;
  int step_bytes = 32;
  /// Whether an MMA's columns go to the lanes of a row in turn, and not in blocks.
  bool deals_columns = false;
};

/// [n, k] as [blocks, block_n, k], padded with zeros.
Weight in_blocks(const Weight& weights, std::int64_t block_n);

}  // namespace ingot::gpu
