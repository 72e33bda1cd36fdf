// Takes the accumulators of a wgmma of 64 rows through a generated epilogue, in the kernels that run several
// layers. The weights' columns are in the order that kernels/hopper_epilogue.cuh describes.
#pragma once

#include "kernels/prelude.cuh"

/// What an epilogue loads for each column, such as a bias, in a block's shared memory. A load from global
/// memory would wait for all that is being read ahead.
///
/// Each of a row's four threads has a `run` of every group of columns. Their
/// words lie side by side, and so in different banks. `entry_bytes` is the room for `Epilogue::width`
/// columns.
template <class Epilogue, int run, int entry_bytes>
struct ColumnCache {
  using Columns = typename Epilogue::Columns;
  using Words = Vector<u32, 4>;
  static constexpr int pieces = run / Epilogue::width;
  static constexpr int words = (sizeof(Columns) + 15) / 16;
  static_assert(16 * words <= entry_bytes);

  int offset;

  /// `threads` threads fill it with the columns from `first` up to `end`, and must then meet a barrier.
  template <int threads>
  INGOT_DEVICE void fill(const Arguments& args, int first, int end) const {
    INGOT_NO_UNROLL
    for (u32 i = thread_id(); first + static_cast<int>(i) * Epilogue::width < end; i += threads) {
      const Columns columns = Epilogue::columns(args, first + i * Epilogue::width);
      Words held[words] = {};
      memcpy(held, &columns, sizeof(Columns));
      INGOT_UNROLL
      for (int word = 0; word < words; ++word)
        at(i / (4 * pieces), i % pieces, i / pieces % 4)[4 * word] = held[word];
    }
  }

  /// A piece of the calling thread's run.
  INGOT_DEVICE Columns read(int group, int piece) const {
    Words held[words];
    INGOT_UNROLL
    for (int word = 0; word < words; ++word) held[word] = at(group, piece, lane_id() % 4)[4 * word];
    Columns columns;
    memcpy(&columns, held, sizeof(Columns));
    return columns;
  }

  INGOT_DEVICE Words* at(int group, int piece, int thread) const {
    return reinterpret_cast<Words*>(shared_memory() + offset) + (group * pieces + piece) * words * 4 + thread;
  }
};

/// `width` results from column `first` of a thread's run, in its upper or lower row. `acc` is its group's.
template <class Result, int width>
INGOT_DEVICE void take_run(Result (&results)[width], const Result* acc, int r, int first) {
  INGOT_UNROLL
  for (int i = 0; i < width; ++i) results[i] = acc[(first + i) / 2 * 4 + 2 * r + (first + i) % 2];
}

/// A thread's upper and lower row. One that does not exist reads row 0, and is not stored.
template <class Epilogue>
struct SlabRows {
  /// `number_of(r)` is the row of the result that is the slab's row `r`, or negative.
  template <class NumberOf>
  INGOT_DEVICE SlabRows(const Arguments& args, const NumberOf& number_of) {
    INGOT_UNROLL
    for (int r = 0; r < 2; ++r) {
      const int number = number_of(wave_id() % 4 * 16 + 8 * r + lane_id() / 4);
      exist[r] = number >= 0;
      starts[r] = Epilogue::row(args, 0, larger(number, 0));
    }
  }

  bool exist[2];
  typename Epilogue::Row starts[2];
};

/// A whole row of `tile_n` results at once. Make it before the wgmmas, so that its loads run under them.
template <class Epilogue, int tile_n, int run, int entry_bytes>
class SlabResults {
 public:
  using Cache = ColumnCache<Epilogue, run, entry_bytes>;
  using Sums = typename Epilogue::Result[tile_n / 2];

  INGOT_DEVICE SlabResults(const Arguments& args, const SlabRows<Epilogue>& rows, int n, Cache cache)
      : args_(args), rows_(rows), n_(n), cache_(cache) {
    INGOT_UNROLL
    for (int group = 0; group < groups_ahead; ++group) fetch(group);
  }

  INGOT_DEVICE void store(const Sums& acc) {
    for_each_piece(acc, [&](int r, int column, const auto& columns, const auto& inputs, const auto* results) {
      if (exists(r, column)) Epilogue::store(args_, rows_.starts[r], column, columns, inputs, results);
    });
  }

  /// For an epilogue that keeps its results: calls `take(r, column, part)`, with zeros for what does not
  /// exist.
  template <class Part, class Take>
  INGOT_DEVICE void keep(const Sums& acc, const Take& take) {
    for_each_piece(acc, [&](int r, int column, const auto& columns, const auto& inputs, const auto* results) {
      Part part{};
      if (exists(r, column)) Epilogue::store(args_, rows_.starts[r], column, columns, inputs, results, &part);
      take(r, column, part);
    });
  }

 private:
  static constexpr int groups = tile_n / (4 * run);
  static constexpr int pieces = run / Epilogue::width;
  using Inputs = typename Epilogue::Inputs[2][pieces];
  static constexpr int bytes_ahead = 64;
  static constexpr int groups_ahead = larger(1, smaller<int>(groups, bytes_ahead / sizeof(Inputs)));

  static INGOT_DEVICE int column_of(int group, int piece) {
    return (4 * group + lane_id() % 4) * run + piece * Epilogue::width;
  }
  INGOT_DEVICE bool exists(int r, int column) const { return rows_.exist[r] && column < n_; }

  INGOT_DEVICE void fetch(int group) {
    INGOT_UNROLL
    for (int i = 0; i < 2 * pieces; ++i) {
      const int column = column_of(group, i / 2);
      inputs_[group % groups_ahead][i % 2][i / 2] =
          Epilogue::inputs(args_, rows_.starts[i % 2], column < n_ ? column : 0);
    }
  }

  template <class Visit>
  INGOT_DEVICE void for_each_piece(const Sums& acc, const Visit& visit) {
    INGOT_UNROLL
    for (int group = 0; group < groups; ++group) {
      INGOT_UNROLL
      for (int piece = 0; piece < pieces; ++piece) {
        const typename Epilogue::Columns columns = cache_.read(group, piece);
        INGOT_UNROLL
        for (int r = 0; r < 2; ++r) {
          typename Epilogue::Result results[Epilogue::width];
          take_run(results, acc + 2 * run * group, r, piece * Epilogue::width);
          visit(r, column_of(group, piece), columns, inputs_[group % groups_ahead][r][piece], results);
        }
      }
      if (group + groups_ahead < groups) fetch(group + groups_ahead);
    }
  }

  const Arguments& args_;
  const SlabRows<Epilogue> rows_;
  const int n_;
  const Cache cache_;
  Inputs inputs_[groups_ahead];
};

/// Where a byte of rows of 32, 64 or 128 bytes lies under TMA's and wgmma's swizzle, from a start on 1024
/// bytes.
template <int row_bytes>
INGOT_DEVICE u32 swizzled(u32 byte) {
  return byte ^ (byte >> 3 & (row_bytes - 16));
}
