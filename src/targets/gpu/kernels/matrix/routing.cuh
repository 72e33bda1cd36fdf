// A GroupedMatMul on the tiled GEMM. One block first sorts the rows by their matrices, by counting, into
// whole tiles. The GEMM's blocks then gather their rows through that order, and scatter their results through
// it. Integer atomics decide a row's place in its tile, which no result depends on.
#pragma once

#include "kernels/matrix/strided_matrix.cuh"

/// One tile along M. Those that are not needed have no rows.
struct RowTile {
  int matrix;
  int rows;
};

struct Routes {
  /// Two numbers for each tile: a RowTile.
  int* tiles;
  /// For each place in a tile, its row.
  int* order;

  /// Waits for `sort_rows`.
  INGOT_DEVICE RowTile tile(int number) const {
    pdl_launch_dependents();
    pdl_wait();
    return {tiles[2 * number], tiles[2 * number + 1]};
  }
};

/// `cursors` has room for a number for each matrix, and shared memory for one for each thread.
template <int threads>
INGOT_DEVICE void sort_rows(const i64* indices, int rows, int matrices, int tile_m, int tile_count,
                            int* cursors, const Routes& routes) {
  pdl_launch_dependents();
  pdl_wait();
  for (int i = thread_id(); i < matrices; i += threads) cursors[i] = 0;
  for (int i = thread_id(); i < 2 * tile_count; i += threads) routes.tiles[i] = 0;
  sync_block();
  for (int row = thread_id(); row < rows; row += threads) atomic_add(cursors + indices[row], 1);
  sync_block();

  // Each thread lays out a run of the matrices, after the tiles of the threads before it.
  const int run = (matrices + threads - 1) / threads;
  const int begin = smaller(thread_id() * run, matrices);
  const int end = smaller(begin + run, matrices);
  int* taken = reinterpret_cast<int*>(shared_memory());
  int own = 0;
  for (int matrix = begin; matrix < end; ++matrix) own += (cursors[matrix] + tile_m - 1) / tile_m;
  taken[thread_id()] = own;
  sync_block();
  int tile = 0;
  for (int i = 0; own > 0 && i < thread_id(); ++i) tile += taken[i];
  for (int matrix = begin; matrix < end; ++matrix) {
    int left = cursors[matrix];
    cursors[matrix] = tile * tile_m;
    for (; left > 0; left -= tile_m, ++tile) {
      routes.tiles[2 * tile] = matrix;
      routes.tiles[2 * tile + 1] = smaller(left, tile_m);
    }
  }
  sync_block();
  for (int row = thread_id(); row < rows; row += threads)
    routes.order[atomic_add(cursors + indices[row], 1)] = row;
}

/// Operand A: rows [m, slots, k] with K fastest, in sorted order.
template <class Access_, class Index>
struct GatheredRows {
  using Access = Access_;
  using T = typename Access::Type;

  const T* data;
  const int* order;
  Divisor slots;
  Index m_stride;
  Index slot_stride;

  template <class Tile, int threads>
  class Loader {
   public:
    INGOT_DEVICE Loader(const GatheredRows& rows, const OperandRange<Index>& range)
        : data_(rows.data),
          k_(range.k_begin + Share::element()),
          k_end_(range.k_end),
          lines_left_(range.count - Share::line()) {
      INGOT_UNROLL
      for (int pass = 0; pass < Share::passes; ++pass) {
        const int line = smaller(Share::line() + pass * Share::lines_per_pass, range.count - 1);
        const int row = rows.order[range.first + line];
        offsets_[pass] =
            rows.slots.divide(row) * rows.m_stride + rows.slots.remainder(row) * rows.slot_stride;
      }
    }

    INGOT_DEVICE void copy(int tile, int part = 0, int parts = 1) const {
      if constexpr (!has_async_copies) return part == 0 ? fetched().store(tile) : void();
      INGOT_UNROLL
      for (int pass = 0; pass < Share::passes; ++pass) {
        if (Share::takes(pass, part, parts)) Share::copy(tile, pass, address(pass), is_inside(pass));
      }
    }

    INGOT_DEVICE auto fetched() const -> typename TileShare<Tile, threads, Access::width>::Fetched {
      typename Share::Fetched elements;
      INGOT_UNROLL
      for (int pass = 0; pass < Share::passes; ++pass) elements.load(pass, address(pass), is_inside(pass));
      return elements;
    }

    INGOT_DEVICE void advance() { k_ += Tile::k_extent; }

   private:
    using Share = TileShare<Tile, threads, Access::width>;

    INGOT_DEVICE const T* address(int pass) const { return data_ + (offsets_[pass] + k_); }
    INGOT_DEVICE bool is_inside(int pass) const {
      return k_ < k_end_ && pass * Share::lines_per_pass < lines_left_;
    }

    const T* data_;
    Index k_;
    Index k_end_;
    int lines_left_;
    Index offsets_[Share::passes];
  };
};
