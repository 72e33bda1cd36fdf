// fp8 products with a scale for each block of 128 along K, in both operands.
//
// A first launch rounds the activations, and finds their scales. In the GEMM a block is one stage of the
// pipeline. The tensor cores sum it alone, and float32 arithmetic scales that sum and adds it to the rest.
#pragma once

#include "kernels/functions.cuh"
#include "kernels/hopper.cuh"
#include "kernels/narrow.cuh"

constexpr int scale_block = 128;

/// The activations [m, blocks * 128], as dense codes and as scales [blocks, m].
template <class T>
struct BlockRounding {
  const T* values;
  i64 row_stride;
  int m;
  Divisor blocks;
  f8e4m3fn* codes;
  float* scales;

  /// 8 lanes take a block.
  template <int threads>
  INGOT_DEVICE void run() const {
    constexpr float largest_code = 448;
    // Keeps a block of zeros finite.
    constexpr float least_magnitude = 1e-30F;
    pdl_launch_dependents();
    pdl_wait();
    const int count = m * blocks.value;
    const int number = block_id() * (threads / 8) + thread_id() / 8;
    const int row = blocks.divide(smaller(number, count - 1));
    const int block = blocks.remainder(smaller(number, count - 1));
    const int first = thread_id() % 8 * 16;
    float own[16];
    INGOT_UNROLL
    for (int i = 0; i < 16; i += 8)
      decode_vector(load_vector<8>(values + row * row_stride + block * scale_block + first + i), own + i);
    float largest = least_magnitude;
    INGOT_UNROLL
    for (int i = 0; i < 16; ++i) largest = max_with_nan(largest, fabsf(own[i]));
    INGOT_UNROLL
    for (int lanes = 1; lanes < 8; lanes *= 2) largest = max_with_nan(largest, shuffle_xor(largest, lanes));
    if (number >= count) return;
    const float factor = largest_code / largest;
    Vector<f8e4m3fn, 16> rounded;
    INGOT_UNROLL
    for (int i = 0; i < 16; i += 4) {
      rounded.words[i / 4] = fn::pack_codes<f8e4m3fn>(
          {own[i] * factor, own[i + 1] * factor, own[i + 2] * factor, own[i + 3] * factor});
    }
    store_vector(codes + static_cast<i64>(number) * scale_block + first, rounded);
    if (first == 0) scales[block * m + row] = largest * (1 / largest_code);
  }
};

/// What the GEMM reads of both operands' scales. A tile's columns share theirs.
template <class T>
struct BlockScales {
  const float* of_rows;
  int m;
  /// [groups of columns, blocks].
  const T* of_weights;
  Divisor group_columns;

  /// The mainloop of one tile, for a thread at `place`. `start` waits for a stage, and starts its product for
  /// one slab. `finish` follows the last slab's.
  template <int slabs, int count, class Place, class Start, class Finish>
  INGOT_DEVICE void multiply(float (&acc)[slabs][count], const Place& place, int blocks, Start start,
                             Finish finish) const {
    const T* weight_scales = of_weights + group_columns.divide(place.first_column) * blocks;
    float row_scales[2 * slabs];
    T weight_scale;
    const auto fetch = [&](int block) {
      weight_scale = weight_scales[block];
      INGOT_UNROLL
      for (int r = 0; r < 2 * slabs; ++r) row_scales[r] = of_rows[block * m + place.row(r)];
    };
    fetch(0);
    INGOT_UNROLL
    for (int i = 0; i < slabs * count; ++i) acc[i / count][i % count] = 0;
    INGOT_NO_UNROLL
    for (int block = 0; block < blocks; ++block) {
      float factors[2 * slabs];
      INGOT_UNROLL
      for (int slab = 0; slab < slabs; ++slab) {
        float sums[count];
        start(sums, slab);
        if (slab == 0) {
          INGOT_UNROLL
          for (int r = 0; r < 2 * slabs; ++r) factors[r] = row_scales[r] * decode(weight_scale);
          fetch(smaller(block + 1, blocks - 1));
        }
        wgmma_wait<0>();
        pin(sums);
        if (slab == slabs - 1) finish();
        INGOT_UNROLL
        for (int i = 0; i < count; ++i)
          acc[slab][i] = fmaf(sums[i], factors[2 * slab + i / 2 % 2], acc[slab][i]);
        pin(acc[slab]);
      }
    }
  }
};
