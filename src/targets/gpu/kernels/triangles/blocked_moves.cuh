// The kernels of the blocked algorithms that only move elements: spreading a triangle, and packing the
// operands of an update. Packing makes operands of any strides K-major and padded, so the update's GEMM has
// one layout, and may overwrite the matrix that they came from.
#pragma once

#include "kernels/triangles/matrix_part.cuh"

constexpr int move_threads = 256;
constexpr int move_side = 64;
constexpr int move_pitch = move_side + 1;

/// A block takes one tile on or below the diagonal together with its mirror image, so `from` may be `to`.
template <class T>
INGOT_DEVICE void spread_triangle(const MatrixPart<T>& from, const MatrixPart<T>& to, bool to_lower,
                                  bool to_upper) {
  pdl_launch_dependents();
  const int tiles = static_cast<int>((to.rows + move_side - 1) / move_side);
  const int batch = block_id() / tiles;
  const i64 row = static_cast<i64>(block_id(1)) * move_side;
  const i64 column = static_cast<i64>(block_id() % tiles) * move_side;
  pdl_wait();
  if (column > row) return;

  T* const tile = reinterpret_cast<T*>(shared_memory());
  const int above = row == column ? 0 : move_side;
  from.from(batch, row, column)
      .template fetch<move_side, move_side, move_threads, move_pitch>(
          tile, [&](int i, int j) { return j <= i + above; });
  finish_fetches();
  to.from(batch, row, column)
      .template walk<move_side, move_side, move_threads>([&](int i, int j, T* address, bool exists) {
        const bool is_upper = j > i + above;
        const bool is_kept = j == i + above || (is_upper ? to_upper : to_lower);
        if (exists) *address = is_kept ? tile[is_upper ? j * move_pitch + i : i * move_pitch + j] : 0;
      });
  if (row == column) return;
  to.from(batch, column, row)
      .template walk<move_side, move_side, move_threads>([&](int i, int j, T* address, bool exists) {
        if (exists) *address = to_upper ? tile[j * move_pitch + i] : 0;
      });
}

/// An update's operands. They are packed one below the other, in rows of `padded_k` that end in zeros.
template <class T>
struct UpdateOperands {
  MatrixPart<T> left;
  /// It has no rows if the update is symmetric.
  MatrixPart<T> right;
  i64 triangle_row;
  i64 padded_k;
  i64 batches;
};

/// The grid is (batches * tiles of rows, tiles of K).
template <class T>
INGOT_DEVICE void pack_plainly(const UpdateOperands<T>& operands, T* packed) {
  pdl_launch_dependents();
  const int left_tiles = static_cast<int>((operands.left.rows + move_side - 1) / move_side);
  const int tiles = left_tiles + static_cast<int>((operands.right.rows + move_side - 1) / move_side);
  const int batch = block_id() / tiles;
  const bool is_left = block_id() % tiles < left_tiles;
  const i64 row = static_cast<i64>(block_id() % tiles - (is_left ? 0 : left_tiles)) * move_side;
  const int column = block_id(1) * move_side;
  const MatrixPart<T> source = (is_left ? operands.left : operands.right).from(batch, row, column);
  const i64 reach = is_left ? source.columns + operands.triangle_row - row : 2 * move_side;
  pdl_wait();

  T* const tile = reinterpret_cast<T*>(shared_memory());
  source.template fetch<move_side, move_side, move_threads, move_pitch>(
      tile, [&](int i, int j) { return i + j < reach; });
  finish_fetches();
  const i64 first =
      batch * (operands.left.rows + operands.right.rows) + (is_left ? 0 : operands.left.rows) + row;
  const MatrixPart<T> to = {packed + first * operands.padded_k + column,
                            source.rows,
                            operands.padded_k - column,
                            operands.padded_k,
                            1,
                            0};
  to.template walk<move_side, move_side, move_threads>([&](int i, int j, T* address, bool exists) {
    if (exists) *address = tile[i * move_pitch + j];
  });
}

/// Packs each float as the sum of two float16: 32 high parts and then their 32 low parts fill 128 bytes. A
/// power of two brings each row's largest element to the top of float16's range. `measures` gets two numbers
/// for each row: that power's reciprocal, and the sum of the scaled row's squares.
///
/// A wave takes a row, whose elements must be adjacent, in one order in both operands.
INGOT_DEVICE void pack_split(const UpdateOperands<float>& operands, f16* packed, float* measures) {
  constexpr int run = 4;
  pdl_launch_dependents();
  const i64 rows = operands.left.rows + operands.right.rows;
  const i64 number = static_cast<i64>(block_id()) * (move_threads / wave_size) + wave_id();
  const i64 batch = number / rows;
  const i64 row = number - batch * rows;
  const bool is_left = row < operands.left.rows;
  const float* const source = is_left ? operands.left.from(batch, row, 0).data
                                      : operands.right.from(batch, row - operands.left.rows, 0).data;
  const int end =
      static_cast<int>(operands.left.columns - (is_left ? larger<i64>(row - operands.triangle_row, 0) : 0));
  const int stride = static_cast<int>(operands.left.column_stride);
  const int padded_k = static_cast<int>(operands.padded_k);
  const auto element = [&](int k) { return k < end ? source[k * stride] : 0.0F; };
  pdl_wait();
  if (batch >= operands.batches) return;

  float largest = 0;
  for (int first = lane_id() * run; first < padded_k; first += wave_size * run) {
    INGOT_UNROLL
    for (int i = 0; i < run; ++i) largest = fmaxf(largest, fabsf(element(first + i)));
  }
  INGOT_UNROLL
  for (int mask = 1; mask < wave_size; mask *= 2) largest = fmaxf(largest, shuffle_xor(largest, mask));
  constexpr int bias = 127;
  constexpr int top_exponent = 14;
  const int exponent = larger(static_cast<int>(bit_cast<u32>(largest) >> 23) - bias - top_exponent, 1 - bias);
  const float scale = bit_cast<float>((bias - exponent) << 23);

  float squares = 0;
  for (int first = lane_id() * run; first < padded_k; first += wave_size * run) {
    float values[run];
    INGOT_UNROLL
    for (int i = 0; i < run; ++i) values[i] = element(first + i) * scale;
    squares +=
        (values[0] * values[0] + values[1] * values[1]) + (values[2] * values[2] + values[3] * values[3]);
    const Vector<f16, run> high = encode_vector<f16, run>(values);
    INGOT_UNROLL
    for (int i = 0; i < run; ++i) values[i] -= decode(high[i]);
    f16* const to = packed + 2 * number * padded_k + first / 32 * 64 + first % 32;
    store_vector(to, high);
    store_vector(to + 32, encode_vector<f16, run>(values));
  }
  INGOT_UNROLL
  for (int mask = 1; mask < wave_size; mask *= 2) squares += shuffle_xor(squares, mask);
  if (lane_id() != 0) return;
  measures[2 * number] = bit_cast<float>((bias + exponent) << 23);
  measures[2 * number + 1] = squares;
}
