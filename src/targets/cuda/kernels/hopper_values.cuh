// Transposes V for Hopper's fp8 flash attention, since an 8-bit wgmma takes only K-major operands.
//
// The result is [heads, columns, keys], padded with zeros to 32 columns and 64 keys. Within each 16 keys,
// place 4t + 2h + e holds key 8h + 2t + e, which is the order that a thread has its weights in. Within each
// 32 columns, row 8j + 2q + e holds column 8q + 2j + e, which leaves a thread 8 adjacent results.
#pragma once

#include "kernels/prelude.cuh"

/// A warp transposes 64 keys by 32 columns. Strides are for batch, head and key.
struct Values {
  const u8* from;
  long long strides[3];
  u8* to;
  int keys;
  int columns;
  Divisor heads;
  Divisor key_tiles;
  Divisor column_tiles;
  int tiles;
};

INGOT_DEVICE void transpose_values(const Values& values, int warps) {
  pdl_launch_dependents();
  const int tile = block_id() * warps + wave_id();
  const int line = values.column_tiles.divide(tile);
  const int head = values.key_tiles.divide(line);
  const int first_key = values.key_tiles.remainder(line) * 64 + lane_id() / 8 * 16;
  const int first_row = values.column_tiles.remainder(tile) * 32;
  const int column = first_row + lane_id() % 8 * 4;
  const u8* from = values.from + values.heads.divide(head) * values.strides[0] +
                   values.heads.remainder(head) * values.strides[1] + column;
  pdl_wait();
  if (tile >= values.tiles) return;

  Vector<u8, 4> keys[16];
  INGOT_UNROLL
  for (int key = 0; key < 16; ++key) {
    keys[key] = {};
    if (first_key + key < values.keys && column < values.columns)
      keys[key] = load_vector<4>(from + (first_key + key) * values.strides[2]);
  }
  INGOT_UNROLL
  for (int i = 0; i < 4; ++i) {
    Vector<u8, 16> run{};
    INGOT_UNROLL
    for (int place = 0; place < 16; ++place)
      run.set(place, keys[place / 2 % 2 * 8 + place / 4 * 2 + place % 2][i]);
    const int own = column % 32 + i;
    const long long row = static_cast<long long>(head) * values.column_tiles.value * 32 + first_row +
                          own / 2 % 4 * 8 + own / 8 * 2 + own % 2;
    store_vector(values.to + row * values.key_tiles.value * 64 + first_key, run);
  }
}
