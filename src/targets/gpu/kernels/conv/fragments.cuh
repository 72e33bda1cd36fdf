// What the kernels that keep a tile on the chip share: an MMA of 16 rows, a slab, by weights that were packed
// as its fragments, and results that leave its accumulators through a generated epilogue.
//
// Each vendor's header defines, in the namespace `slab`:
//   row_lanes, lane_rows    how many lanes share a row, and how many rows a lane has;
//   row(r), place()         this lane's rows, and its number among those that share them;
//   columns, lane_sums      one MMA's N, and a lane's accumulators for it, row by row;
//   step_bytes              its K, where the rows come from shared memory;
//   load_rows, load_weights, multiply   that MMA;
//   add_held                a step of 16 bytes from each lane of a row, which are in registers.
//
// The weights' columns are permuted so that a lane's accumulators, over a few MMAs, are a `run` of adjacent
// columns of its rows. The runs of the lanes that share a row make a group.
#pragma once

#include "kernels/prelude.cuh"

template <class T>
using SumOf = Choose<sizeof(T) == 1, int, float>;

#if defined(INGOT_CDNA) || defined(INGOT_RDNA)
#include "kernels/conv/slab_amd.cuh"
#else
#include "kernels/conv/slab_mma_sync.cuh"
#endif

namespace slab {

/// Of one row, in one MMA.
constexpr int lane_columns = columns / row_lanes;

/// Columns `first` onwards of the lane's run in its row `r`, where `acc` is its group's.
template <class Result, int width, class Sum>
INGOT_DEVICE void take_results(Result (&results)[width], const Sum (*acc)[lane_sums], int r, int first) {
  INGOT_UNROLL
  for (int i = 0; i < width; ++i) {
    results[i] =
        static_cast<Result>(acc[(first + i) / lane_columns][lane_columns * r + (first + i) % lane_columns]);
  }
}

}  // namespace slab

/// The whole block starts to copy a multiple of 16 bytes to shared memory.
template <int threads>
INGOT_DEVICE void copy_to_shared(int offset, const void* from, int bytes) {
  for (int byte = thread_id() * 16; byte < bytes; byte += threads * 16)
    copy_async<16>(shared_memory() + offset + byte, static_cast<const char*>(from) + byte, true);
}
