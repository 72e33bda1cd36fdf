// The tiled GEMM's mainloop on AMD's matrix cores. It has no branch but its own.
//
// A K tile waits in registers for a whole iteration, and then goes to shared memory. With one stage there, an
// iteration takes a second barrier, and a tile twice as large fits.
//
// A wave multiplies each step of K in four quadrants: A0 B0, A0 B1, A1 B0, A1 B1. Each half of a fragment is
// loaded again while the quadrants that do not need it run. That hides the latency of shared memory with one
// set of fragments, where double buffering takes two.
#pragma once

#include "kernels/matrix/amd_instructions.cuh"
#include "kernels/matrix/shared_tile.cuh"

namespace amd {

/// `start_a` and `start_b` are the fragments'. The last iterations move zeros, and touch no global memory.
template <int stages, int steps, class Mma, class LoaderA, class LoaderB>
INGOT_DEVICE void mainloop(Mma& mma, LoaderA& a, LoaderB& b, int start_a, int start_b, int k_tiles_left) {
  static_assert(stages == 1 || stages == 2);
  constexpr int tile_b = Mma::FragmentA::tile_bytes;
  constexpr int stage_bytes = tile_b + Mma::FragmentB::tile_bytes;
  typename Mma::FragmentA left;
  typename Mma::FragmentB right;
  int reading = 0;
  const auto load_left = [&](int half, int step) {
    left.load_half(half, reading, start_a, step * Mma::step);
  };
  const auto load_right = [&](int half, int step) {
    right.load_half(half, reading + tile_b, start_b, step * Mma::step);
  };
  const auto refill = [](auto& loader, auto& waiting, int tile) {
    waiting.store(tile);
    loader.advance();
    waiting = fetch_tile(loader);
  };
  const auto multiply = [&](int left_half, int right_half, bool refills = false) {
    mma.add_quadrant(left, right, left_half, right_half);
    if (refills) interleave_with_copies<Mma::quadrant_instructions>();
    keep_order();
  };

  auto next_a = fetch_tile(a);
  auto next_b = fetch_tile(b);
  refill(a, next_a, 0);
  refill(b, next_b, tile_b);
  sync_tiles();
  load_left(0, 0);
  load_right(0, 0);
  INGOT_NO_UNROLL
  do {
    const int writing = stages == 1 ? 0 : stage_bytes - reading;
    INGOT_UNROLL
    for (int step = 0; step < steps; ++step) {
      const bool is_last = step == steps - 1;
      // A single stage is free only once its last fragments have been read.
      const bool refills_a = stages == 1 ? is_last : step == 0;
      load_right(1, step);
      load_left(1, step);
      keep_order();
      multiply(0, 0);
      if (stages == 1 && is_last) sync_tiles();

      if (refills_a) refill(a, next_a, writing);
      multiply(0, 1, refills_a);

      if (is_last) {
        refill(b, next_b, writing + tile_b);
      } else {
        load_left(0, step + 1);
        keep_order();
      }
      multiply(1, 0, is_last);

      if (is_last) {
        reading = writing;
        sync_tiles();
        load_left(0, 0);
      }
      load_right(0, is_last ? 0 : step + 1);
      keep_order();
      multiply(1, 1);
    }
  } while (--k_tiles_left > 0);
}

}  // namespace amd
