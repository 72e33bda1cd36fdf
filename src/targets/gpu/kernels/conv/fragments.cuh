// What the kernels that keep a tile on the chip share: weights that were packed as mma.sync's fragments, and
// results that leave its accumulators through a generated epilogue.
//
// The weights' columns are permuted so that a thread's accumulators, over `run` / 2 MMAs of 8 columns, are
// `run` adjacent columns of rows lane / 4 and 8 + lane / 4. Four threads' runs make a group.
#pragma once

#include "kernels/matrix/mma_instructions.cuh"

template <class T>
using SumOf = Choose<sizeof(T) == 1, int, float>;

/// The whole block starts to copy a multiple of 16 bytes to shared memory.
template <int threads>
INGOT_DEVICE void copy_to_shared(int offset, const void* from, int bytes) {
  for (int byte = thread_id() * 16; byte < bytes; byte += threads * 16)
    copy_async<16>(shared_memory() + offset + byte, static_cast<const char*>(from) + byte, true);
}

/// `n` words of this lane's, in a fragment that has as many for each lane.
template <int n>
INGOT_DEVICE Vector<u32, n> lane_words(int offset) {
  return load_vector<n>(reinterpret_cast<const u32*>(shared_memory() + offset) + lane_id() * n);
}

/// Columns `first` onwards of the thread's run in its upper or lower row, where `acc` is its group's.
template <class Result, int width, class Sum>
INGOT_DEVICE void take_results(Result (&results)[width], const Sum (*acc)[4], int half, int first) {
  INGOT_UNROLL
  for (int i = 0; i < width; ++i)
    results[i] = static_cast<Result>(acc[(first + i) / 2][2 * half + (first + i) % 2]);
}
