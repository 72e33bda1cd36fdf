// A part of a matrix with any strides, as the jobs of schedule/blocked.h name it, and how a block moves its
// tiles.
#pragma once

#include "kernels/prelude.cuh"

template <class T>
struct MatrixPart {
  T* data;
  i64 rows;
  i64 columns;
  i64 row_stride;
  i64 column_stride;
  i64 batch_stride;

  /// What lies from this element on, in one matrix of the batch.
  INGOT_DEVICE MatrixPart from(i64 batch, i64 row, i64 column) const {
    return {data + batch * batch_stride + row * row_stride + column * column_stride,
            rows - row,
            columns - column,
            row_stride,
            column_stride,
            0};
  }

  INGOT_DEVICE MatrixPart transposed() const {
    return {data, columns, rows, column_stride, row_stride, batch_stride};
  }

  /// Calls `visit(row, column, address, exists)` for this thread's share of the tile at the part's corner.
  /// Neighbouring threads take neighbours in memory.
  template <int tile_rows, int tile_columns, int threads, class Visit>
  INGOT_DEVICE void for_each(Visit visit) const {
    if (column_stride == 1 || column_stride == -1) return walk<tile_rows, tile_columns, threads>(visit);
    transposed().template walk<tile_columns, tile_rows, threads>(
        [&](int column, int row, T* address, bool exists) { visit(row, column, address, exists); });
  }

  /// Starts copying to a tile in shared memory. The elements that are not `wanted`, or not there, become zero
  /// and are not read.
  template <int tile_rows, int tile_columns, int threads, int pitch, class Wanted>
  INGOT_DEVICE void fetch(T* tile, Wanted wanted) const {
    for_each<tile_rows, tile_columns, threads>([&](int row, int column, const T* address, bool exists) {
      copy_async<sizeof(T)>(tile + row * pitch + column, address, exists && wanted(row, column));
    });
  }

  template <int tile_rows, int tile_columns, int threads, class Visit>
  INGOT_DEVICE void walk(Visit visit) const {
    static_assert(threads % tile_columns == 0 && tile_rows * tile_columns % threads == 0);
    constexpr int step = threads / tile_columns;
    const int first = static_cast<unsigned>(thread_id()) / tile_columns;
    const int column = static_cast<unsigned>(thread_id()) % tile_columns;
    const int end = column < columns ? static_cast<int>(smaller<i64>(rows, tile_rows)) : 0;
    T* address = data + first * row_stride + column * column_stride;
    for (int pass = 0; pass < tile_rows / step; ++pass, address += step * row_stride) {
      const int row = first + pass * step;
      visit(row, column, address, row < end);
    }
  }
};

/// Waits until every thread's fetches have arrived.
INGOT_DEVICE void finish_fetches() {
  commit_copies();
  wait_for_copies<0>();
  sync_block();
}
