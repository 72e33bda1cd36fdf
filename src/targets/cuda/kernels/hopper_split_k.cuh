// Split-K on Hopper: the blocks of a cluster each have one warpgroup's sums over a part of K, and add them
// through distributed shared memory.
#pragma once

#include "kernels/hopper.cuh"

/// Warp w of every block sends its accumulators to block w % splits, which adds them in the order of rank.
/// Returns whether this warp holds the total. They arrive at `offset`, and complete one of four mbarriers of
/// one arrival, which the cluster must have published.
template <class Accumulator, int count>
INGOT_DEVICE bool reduce_split_k(Accumulator (&acc)[count], int splits, int rank, int offset,
                                 Mbarrier arrived) {
  constexpr int warp_bytes = count * 32 * 4;
  const int warp = shuffle(wave_id(), 0);
  const int owner = warp % splits;
  const int others = splits - 1;
  const int slots = offset + warp / splits * others * warp_bytes + lane_id() * 16;
  if (rank != owner) {
    const u32 slot = in_block(
        shared_address(shared_memory()) + slots + (rank - (rank > owner ? 1 : 0)) * warp_bytes, owner);
    const u32 barrier = in_block(arrived[warp].address, owner);
    INGOT_UNROLL
    for (int i = 0; i < count; i += 4) st_async(slot + i * 128, barrier, acc + i);
    return false;
  }
  if (lane_id() == 0) arrived[warp].arrive_expecting(others * warp_bytes);
  arrived[warp].wait(0);
  INGOT_NO_UNROLL
  for (int other = 0; other < others; ++other) {
    const auto* slot = reinterpret_cast<const Accumulator*>(shared_memory() + slots + other * warp_bytes);
    INGOT_UNROLL
    for (int i = 0; i < count; i += 4) {
      const Vector<Accumulator, 4> part = load_vector<4>(slot + i * 32);
      INGOT_UNROLL
      for (int j = 0; j < 4; ++j) acc[i + j] += part[j];
    }
  }
  return true;
}
