#pragma once

#include <string>
#include <vector>

#include "targets/cuda/hopper/gemm_problem.h"

namespace ingot::cuda {

/// One way to divide a GemmProblem among blocks and warpgroups. See kernels/hopper_gemm.cuh.
struct GemmTiling {
  int m = 128;
  int n = 128;
  /// The consumers that cooperate on one tile: a group. Several groups ping-pong.
  int warpgroups = 1;
  int pingpong_groups = 1;
  /// On one SM. With room for two, PDL can start the next kernel beside this one too.
  int blocks = 1;
  bool multicast = false;
  int splits = 1;
  /// Under stream-K, about how many blocks may share a tile of the last wave. 0 without it.
  int sharers = 0;
  /// Whether float32 operands are split, and not rounded to tf32.
  bool tf32x3 = false;
  /// Unless 1, K is cut into so many slices, whose results a second launch adds: see sliced_k.h.
  int slices = 1;

  int consumers() const { return warpgroups * pingpong_groups; }
  int cluster() const { return multicast ? 2 : splits; }
  int accumulators_per_thread() const { return m / warpgroups * n / 128; }
  int stage_bytes(int row_bytes) const { return (m + (tf32x3 ? 2 : 1) * n) * row_bytes; }
  /// Of the blocks, or multicast pairs, that the chip holds at once.
  int workers(const gpu::Chip& chip) const { return chip.sms * blocks / cluster(); }
  /// The shared memory that receives the other blocks' accumulators under split-K.
  int partials_bytes() const;
  int stages(const GemmProblem& problem, const gpu::Chip& chip) const;
  std::string name() const;
};

/// How stream-K shares out the last wave. See kernels/hopper_stream_k.cuh.
struct LastWave {
  LastWave(const GemmTiling& tiling, std::int64_t all_tiles, const gpu::Chip& chip);

  std::int64_t tiles = 0;
  std::int64_t workers = 1;
};

/// The order in which blocks take the tiles, for the least traffic with memory. Under a power limit that
/// traffic costs time even where it is hidden.
struct TileOrder {
  TileOrder(const GemmTiling& tiling, const GemmProblem& problem, std::int64_t m_tiles,
            const gpu::Chip& chip);

  /// So many tiles along M, or multicast pairs, are finished before the next along N start.
  std::int64_t band = 1;
  /// Whether no later wave would find a tile's weights in L2. They then go first, and activations stay.
  std::int64_t streams_weights = 0;
};

/// The tilings that make sense for the problem.
std::vector<GemmTiling> gemm_tilings(const GemmProblem& problem, bool tf32x3,
                                     const gpu::StepRequest& request);

double estimated_microseconds(const GemmTiling& tiling, const GemmProblem& problem,
                              const gpu::StepRequest& request);

}  // namespace ingot::cuda
