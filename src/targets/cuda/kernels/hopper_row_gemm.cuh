// The MMA of kernels/conv/row_gemm.cuh on Hopper. With mma.sync each warp reads all the weights for its 16
// rows, and shared memory is the bound. A wgmma reads them once for four warps, and takes A from registers.
#pragma once

#include "kernels/hopper.cuh"

template <class Wgmma>
struct WarpgroupMma {
  static constexpr int team = 4;

  static INGOT_DEVICE void publish() { fence_async_proxy(); }

  template <int steps, class Accumulator, int count>
  static INGOT_DEVICE void add(Accumulator (&acc)[1][count][4], const Vector<u32, 4> (*a)[2], int offset) {
    constexpr int matrix_bytes = 128;
    constexpr int fragment_bytes = 4 * matrix_bytes;
    auto& sums = reinterpret_cast<Accumulator(&)[4 * count]>(acc);
    const u64 b =
        wgmma_descriptor<16, fragment_bytes>(shared_address(shared_memory()) + offset, matrix_bytes);
    u32 words[8 * steps];
    INGOT_UNROLL
    for (int i = 0; i < 8 * steps; ++i) words[i] = a[i / 8][i % 2].words[i % 8 / 2];
    pin(words);
    pin(sums);
    sync_wave();
    wgmma_fence();
    INGOT_UNROLL
    for (int i = 0; i < 2 * steps; ++i)
      Wgmma::run(sums, words + 4 * i, b + (i / 2 * count * fragment_bytes + i % 2 * 2 * matrix_bytes) / 16,
                 true);
    wgmma_commit();
    wgmma_wait<0>();
    pin(sums);
  }
};
