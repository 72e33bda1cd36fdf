// blocked::Update of operands that are split in two float16, on Hopper: a warp-specialised GEMM. A block
// takes a tile of 128 by 128. One producer warp fills a software pipeline by TMA, and each of two consumer
// warpgroups runs wgmma on half of the rows.
//
// The products of a stage's high parts are added to float32 totals while those with its low parts run. The
// latter are too small for their rounding to matter, so they stay in the wgmma accumulators throughout.
#pragma once

#include "kernels/hopper.cuh"
#include "kernels/triangles/blocked_results.cuh"

/// Config gives: stages, width, producer_registers, consumer_registers.
template <class Config, class Wgmma>
class HopperUpdate {
 public:
  static INGOT_DEVICE void run(const UpdateProblem<float>& problem, const Descriptor& packed) {
    pdl_launch_dependents();
    const UpdateTile tile = problem.tile<side>();
    if (tile.k_tiles == 0) return pdl_wait();
    const int warpgroup = warpgroup_id();
    if (thread_id() == consumers * warpgroup_threads) prefetch_descriptor(packed);
    if (thread_id() < stages) {
      full()[thread_id()].initialize(1);
      empty()[thread_id()].initialize(4 * consumers);
    }
    publish_mbarriers<false>();
    pdl_wait();

    if (warpgroup == consumers) {
      setmaxnreg_dec<Config::producer_registers>();
      if (shuffle(wave_id(), 0) % 4 == 0 && is_elected()) produce(tile, packed);
    } else {
      setmaxnreg_inc<Config::consumer_registers>();
      consume(problem, tile, warpgroup);
    }
  }

 private:
  static constexpr int side = 128;
  static constexpr int consumers = 2;
  static constexpr int stages = Config::stages;
  static constexpr int row_bytes = 128;
  static constexpr int operand_bytes = side * row_bytes;
  static constexpr int accumulator_count = side / 2;

  struct Places {
    static constexpr int rows = 2;
    static constexpr int columns = accumulator_count / 2;
    int first_row;
    int first_column;

    INGOT_DEVICE int row(int i) const { return first_row + 8 * i; }
    INGOT_DEVICE int column(int j) const { return first_column + j / 2 * 8 + j % 2; }
  };

  static INGOT_DEVICE u32 stage_at(int stage) {
    return shared_address(shared_memory()) + stage * 2 * operand_bytes;
  }
  static INGOT_DEVICE Mbarrier full() { return {stage_at(stages)}; }
  static INGOT_DEVICE Mbarrier empty() { return full()[stages]; }

  static INGOT_DEVICE void produce(const UpdateTile& tile, const Descriptor& packed) {
    PipelineState<stages> pipeline;
    INGOT_NO_UNROLL
    for (int i = 0; i < tile.k_tiles; ++i, pipeline.advance()) {
      const int k = i * (row_bytes / 2);
      const Mbarrier arrived = full()[pipeline.stage];
      empty()[pipeline.stage].wait(pipeline.parity ^ 1);
      arrived.arrive_expecting(2 * operand_bytes);
      tma_load(stage_at(pipeline.stage), arrived, packed, k, static_cast<int>(tile.left_row));
      tma_load(stage_at(pipeline.stage) + operand_bytes, arrived, packed, k,
               static_cast<int>(tile.right_row));
    }
  }

  /// Brings the tile's old results as far as the L2 cache.
  static INGOT_DEVICE void prefetch_results(const UpdateProblem<float>& problem, const UpdateTile& tile) {
    constexpr int line = 32;
    const MatrixPart<float> part =
        problem.result.from(tile.batch, tile.row + thread_id() / 2, tile.column + thread_id() % 2 * 2 * line);
    INGOT_UNROLL
    for (int column = 0; column < 2 * line; column += line) {
      if (part.rows > 0 && column < part.columns)
        asm volatile("prefetch.global.L2 [%0];" ::"l"(part.data + column));
    }
  }

  static INGOT_DEVICE void consume(const UpdateProblem<float>& problem, const UpdateTile& tile,
                                   int warpgroup) {
    // Steps of a wgmma descriptor, which counts 16 bytes.
    constexpr int half = 2;
    constexpr int low = 4;
    prefetch_results(problem, tile);
    float totals[accumulator_count] = {};
    float large[accumulator_count];
    float small[accumulator_count];
    PipelineState<stages> pipeline;
    int previous = 0;
    INGOT_NO_UNROLL
    for (int i = 0; i < tile.k_tiles; ++i, pipeline.advance()) {
      const u64 a =
          wgmma_descriptor<row_bytes>(stage_at(pipeline.stage) + warpgroup * (operand_bytes / consumers));
      const u64 b = wgmma_descriptor<row_bytes>(stage_at(pipeline.stage) + operand_bytes);
      full()[pipeline.stage].wait(pipeline.parity);
      pin(large);
      wgmma_fence();
      Wgmma::run(large, a, b, false);
      Wgmma::run(large, a + half, b + half, true);
      wgmma_commit();
      Wgmma::run(small, a + low, b, i > 0);
      Wgmma::run(small, a + low + half, b + half, true);
      Wgmma::run(small, a, b + low, true);
      Wgmma::run(small, a + half, b + low + half, true);
      wgmma_commit();
      wgmma_wait<1>();
      pin(large);
      if (i > 0 && lane_id() == 0) empty()[previous].arrive();
      previous = pipeline.stage;
      INGOT_UNROLL
      for (int j = 0; j < accumulator_count; ++j) totals[j] += large[j];
      pin(totals);
    }
    wgmma_wait<0>();
    pin(small);

    float acc[Places::rows][Places::columns];
    INGOT_UNROLL
    for (int j = 0; j < accumulator_count; ++j) acc[j / 2 % 2][j / 4 * 2 + j % 2] = totals[j] + small[j];
    const Places places = {warpgroup * 64 + wave_id() % 4 * 16 + lane_id() / 4, lane_id() % 4 * 2};
    UpdateResults<float, side, smaller(Config::width, 2), true, Places>::write(problem, tile, places, acc);
  }
};
