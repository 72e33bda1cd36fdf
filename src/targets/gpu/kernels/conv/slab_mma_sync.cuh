// The MMA of kernels/conv/fragments.cuh on NVIDIA's tensor cores.
#pragma once

#include "kernels/matrix/mma_instructions.cuh"

namespace slab {

constexpr int row_lanes = 4;
constexpr int lane_rows = 2;
constexpr int columns = 8;
constexpr int lane_sums = 4;
constexpr int step_bytes = 32;

INGOT_DEVICE int row(int r) { return 8 * r + lane_id() / 4; }
INGOT_DEVICE int place() { return lane_id() % 4; }

struct Rows {
  u32 words[4];
};
using Weights = Vector<u32, 2>;

INGOT_DEVICE Rows load_rows(int offset, int pitch) {
  Rows rows;
  ldmatrix<false>(rows.words, shared_memory() + offset + lane_id() % 16 * pitch + lane_id() / 16 * 16);
  return rows;
}

INGOT_DEVICE Weights load_weights(int offset) {
  return load_vector<2>(reinterpret_cast<const u32*>(shared_memory() + offset) + 2 * lane_id());
}

template <class A, class B, class Sum>
INGOT_DEVICE void multiply(Sum (&acc)[lane_sums], const Rows& a, const Weights& b) {
  mma<A, B>(acc, a.words, b.words[0], b.words[1]);
}

/// The `count` fragments of the weights start at `offset`. Each is four of ldmatrix's matrices.
template <class A, class B, class Sum, int slabs, int count>
INGOT_DEVICE void add_held(Sum (&acc)[slabs][count][lane_sums], const Vector<u32, 4> (&a)[slabs * lane_rows],
                           int offset) {
  INGOT_UNROLL
  for (int j = 0; j < count; ++j) {
    u32 b[4];
    ldmatrix<false>(b, shared_memory() + offset + (j * wave_size + lane_id()) * 16);
    INGOT_UNROLL
    for (int word = 0; word < 4; word += 2) {
      INGOT_UNROLL
      for (int i = 0; i < slabs; ++i) {
        const u32* upper = a[2 * i].words + word;
        const u32* lower = a[2 * i + 1].words + word;
        mma<A, B>(acc[i][j], {upper[0], lower[0], upper[1], lower[1]}, b[word], b[word + 1]);
      }
    }
  }
}

}  // namespace slab
