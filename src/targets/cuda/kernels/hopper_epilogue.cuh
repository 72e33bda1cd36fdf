// Takes a warpgroup's sums from registers through the generated epilogue, tile after tile.
//
// Within each 32 columns the weights are ordered so that a thread's sums are 8 adjacent columns. A `Place`
// says where a thread's part of a tile lies: `first_column`, and for each of its rows r, whether it `has(r)`
// and a `row(r)` that can be read in any case.
#pragma once

#include "kernels/hopper.cuh"

/// `slabs` are products of 64 rows. `spare_registers` hold what is read ahead.
template <class Epilogue, int slabs, int tile_columns, int spare_registers>
class TileEpilogue {
 public:
  using Sums = typename Epilogue::Result[slabs][tile_columns / 2];

  INGOT_DEVICE TileEpilogue(const Arguments& args, int columns) : args_(args), column_count_(columns) {}

  /// Waits for earlier kernels, and starts to read for the first tile.
  template <class Place>
  INGOT_DEVICE void begin(const Place& place) {
    find_rows(rows_, place);
    wait_for_earlier_kernels();
    INGOT_UNROLL
    for (int group = 0; group < inputs_ahead; ++group)
      fetch(inputs_[group], rows_, place.first_column + 32 * group);
    prefetch_inputs(rows_, place.first_column);
  }

  /// Comes before each tile's products.
  INGOT_DEVICE void prepare(int first_column) {
    INGOT_UNROLL
    for (int group = 0; group < columns_ahead; ++group) fetch(columns_[group], first_column + 32 * group);
  }

  /// As registers come free they read for the `next` tile, since a shallow product is too quick to hide that.
  template <class Place>
  INGOT_DEVICE void store(const Sums& sums, const Place& place, bool has_next, const Place& next) {
    Rows next_rows;
    find_rows(next_rows, next);
    if (has_next) prefetch_inputs(next_rows, next.first_column);
    INGOT_UNROLL
    for (int group = 0; group < groups; ++group) {
      Inputs& inputs = inputs_[group % inputs_ahead];
      Columns& columns = columns_[group % columns_ahead];
      INGOT_UNROLL
      for (int r = 0; r < 2 * slabs; ++r) {
        typename Epilogue::Result results[8];
        INGOT_UNROLL
        for (int i = 0; i < 8; ++i) results[i] = sums[r / 2][16 * group + i / 2 * 4 + r % 2 * 2 + i % 2];
        INGOT_UNROLL
        for (int piece = 0; piece < pieces; ++piece) {
          const int column = place.first_column + 32 * group + piece * Epilogue::width;
          if (!place.has(r) || column >= column_count_) continue;
          Epilogue::store(args_, rows_[r], column, columns[piece], inputs[r][piece],
                          results + piece * Epilogue::width);
        }
      }
      if (group + columns_ahead < groups) fetch(columns, place.first_column + 32 * (group + columns_ahead));
      if (group + inputs_ahead < groups) {
        fetch(inputs, rows_, place.first_column + 32 * (group + inputs_ahead));
      } else if (has_next) {
        fetch(inputs, next_rows, next.first_column + 32 * (group % inputs_ahead));
      }
    }
    INGOT_UNROLL
    for (int r = 0; r < 2 * slabs; ++r) rows_[r] = next_rows[r];
  }

 private:
  static constexpr int groups = tile_columns / 32;
  static constexpr int pieces = 8 / Epilogue::width;

  // What a thread reads for 8 columns of its rows, and for how many such groups it reads ahead. The inputs
  // come from memory and get the registers first; the columns' own values are mostly in L1.
  using Rows = typename Epilogue::Row[2 * slabs];
  using Inputs = typename Epilogue::Inputs[2 * slabs][pieces];
  using Columns = typename Epilogue::Columns[pieces];
  static constexpr int input_registers = (sizeof(Inputs) + 3) / 4;
  static constexpr int column_registers = (sizeof(Columns) + 3) / 4;
  static constexpr int inputs_ahead =
      larger(1, smaller(groups, (spare_registers - column_registers / 2) / input_registers));
  static constexpr int columns_ahead =
      larger(1, smaller(groups, (spare_registers - inputs_ahead * input_registers) / column_registers));

  template <class Place>
  INGOT_DEVICE void find_rows(Rows& rows, const Place& place) const {
    INGOT_UNROLL
    for (int r = 0; r < 2 * slabs; ++r) rows[r] = Epilogue::row(args_, 0, place.row(r));
  }

  /// Columns past the end read column 0 instead, and are not stored.
  INGOT_DEVICE typename Epilogue::Index column_to_read(int first_column, int piece) const {
    const int wanted = first_column + piece * Epilogue::width;
    return wanted < column_count_ ? wanted : 0;
  }

  INGOT_DEVICE void fetch(Columns& columns, int first_column) const {
    INGOT_UNROLL
    for (int piece = 0; piece < pieces; ++piece)
      columns[piece] = Epilogue::columns(args_, column_to_read(first_column, piece));
  }

  INGOT_DEVICE void fetch(Inputs& inputs, const Rows& rows, int first_column) const {
    INGOT_UNROLL
    for (int i = 0; i < 2 * slabs * pieces; ++i)
      inputs[i / pieces][i % pieces] =
          Epilogue::inputs(args_, rows[i / pieces], column_to_read(first_column, i % pieces));
  }

  /// Where registers cannot hold a whole tile's inputs, each group would otherwise wait for memory in turn.
  /// The four threads of a row share its columns.
  INGOT_DEVICE void prefetch_inputs(const Rows& rows, int first_column) const {
    if constexpr (Epilogue::widest_input_bytes > 0 && inputs_ahead < groups) {
      constexpr int step = prefetched_bytes / Epilogue::widest_input_bytes;
      const int thread = lane_id() % 4;
      INGOT_UNROLL
      for (int first = 0; first < tile_columns; first += 4 * step) {
        const int within = first + thread * step;
        const int column = first_column - 8 * thread + within;
        if (within >= tile_columns || column >= column_count_) continue;
        INGOT_UNROLL
        for (int r = 0; r < 2 * slabs; ++r) Epilogue::prefetch_inputs(args_, rows[r], column);
      }
    }
  }

  const Arguments& args_;
  const int column_count_;
  Rows rows_;
  Inputs inputs_[inputs_ahead];
  Columns columns_[columns_ahead];
};
