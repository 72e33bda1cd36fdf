// Hopper's fused epilogue: takes a warpgroup's wgmma accumulators from registers through the generated code,
// tile after tile. They never pass through shared memory, which is left to the pipeline.
//
// Instead the weights are packed in an order that makes a thread's accumulators runs of adjacent columns,
// which it stores as vectors. Four threads' runs make a group. A `Place` says where a thread's part of a tile
// lies: `first_column`, and for each of its rows r, whether it `has(r)` and a `row(r)` that can be read in
// any case.
#pragma once

#include "kernels/hopper_extras.cuh"

/// `slabs` are wgmmas of 64 rows. Epilogue also gives: run (8 or 16 columns); spare_registers, which hold
/// what is read ahead; column_bytes, of shared memory that each warp has for each column.
template <class Epilogue, int slabs, int tile_n>
class TileEpilogue {
 public:
  using Accumulators = typename Epilogue::Result[slabs][tile_n / 2];

  static constexpr int shared_bytes_per_warp = tile_n * Epilogue::column_bytes;

  /// The thread's first column within a tile.
  static INGOT_DEVICE int own_column() { return lane_id() % 4 * run; }

  /// The first warp's shared memory starts at `column_cache`, on 16 bytes.
  INGOT_DEVICE TileEpilogue(const Arguments& args, int columns, int column_cache)
      : args_(args), column_count_(columns), column_cache_(column_cache) {}

  /// Does the PDL wait, and starts to read for the first tile.
  template <class Place>
  INGOT_DEVICE void begin(const Place& place) {
    find_rows(rows_, place);
    pdl_wait();
    INGOT_UNROLL
    for (int group = 0; group < inputs_ahead; ++group)
      fetch(inputs_[group], rows_, place.first_column + group_columns * group);
    prefetch_inputs(rows_, place.first_column);
  }

  /// Comes before each tile's mainloop.
  INGOT_DEVICE void prepare(int first_column) {
    if constexpr (caches_columns) {
      if (first_column != cached_column_ && lane_id() < runs)
        fetch(columns_[0], first_column + lane_id() / 4 * group_columns);
    } else {
      INGOT_UNROLL
      for (int group = 0; group < columns_ahead; ++group)
        fetch(columns_[group], first_column + group_columns * group);
    }
    norm_.before_mainloop(args_, rows_, first_column);
  }

  /// As registers come free they read for the `next` tile, since a short mainloop is too quick to hide that.
  template <class Place, class Extras = TileExtras<Epilogue, 2 * slabs, tile_n / (4 * Epilogue::run)>>
  INGOT_DEVICE void store(const Accumulators& acc, const Place& place, bool has_next, const Place& next,
                          Extras&& extras = Extras()) {
    norm_.after_mainloop(args_, rows_, place.first_column);
    if constexpr (caches_columns) fill_cache(place.first_column);
    Rows next_rows;
    find_rows(next_rows, next);
    if (has_next) prefetch_inputs(next_rows, next.first_column);
    INGOT_UNROLL
    for (int group = 0; group < groups; ++group) {
      Inputs& inputs = inputs_[group % inputs_ahead];
      Columns& columns = columns_[group % columns_ahead];
      if constexpr (caches_columns) read_cache(columns, group);
      INGOT_UNROLL
      for (int r = 0; r < 2 * slabs; ++r) {
        typename Epilogue::Result results[run];
        INGOT_UNROLL
        for (int i = 0; i < run; ++i)
          results[i] = acc[r / 2][2 * run * group + i / 2 * 4 + r % 2 * 2 + i % 2];
        INGOT_UNROLL
        for (int piece = 0; piece < pieces; ++piece) {
          const int column = place.first_column + group_columns * group + piece * Epilogue::width;
          if (!place.has(r) || column >= column_count_) continue;
          extras.store(r, group, args_, rows_[r], column, columns[piece], inputs[r][piece],
                       results + piece * Epilogue::width);
        }
      }
      extras.end_group(args_, place, group, column_count_);
      if (!caches_columns && group + columns_ahead < groups)
        fetch(columns, place.first_column + group_columns * (group + columns_ahead));
      if (group + inputs_ahead < groups) {
        fetch(inputs, rows_, place.first_column + group_columns * (group + inputs_ahead));
      } else if (has_next) {
        fetch(inputs, next_rows, next.first_column + group_columns * (group % inputs_ahead));
      }
    }
    extras.end_tile(args_, place, rows_, column_count_);
    INGOT_UNROLL
    for (int r = 0; r < 2 * slabs; ++r) rows_[r] = next_rows[r];
  }

 private:
  static constexpr int run = Epilogue::run;
  static constexpr int group_columns = 4 * run;
  static constexpr int groups = tile_n / group_columns;
  static constexpr int pieces = run / Epilogue::width;
  static constexpr int spare_registers =
      larger(Epilogue::spare_registers - TileNorm<Epilogue, 2 * slabs>::registers, 0);

  // What a thread reads for one group of its rows, and for how many groups it reads ahead. The inputs
  // come from memory and get the registers first.
  using Rows = typename Epilogue::Row[2 * slabs];
  using Inputs = typename Epilogue::Inputs[2 * slabs][pieces];
  using Columns = typename Epilogue::Columns[pieces];
  static constexpr int input_registers = (sizeof(Inputs) + 3) / 4;
  static constexpr int column_registers = (sizeof(Columns) + 3) / 4;
  static constexpr int inputs_ahead =
      larger(1, smaller(groups, (spare_registers - column_registers / 2) / input_registers));
  static constexpr int columns_that_fit =
      (spare_registers - inputs_ahead * input_registers) / column_registers;

  // Loads return in order, so one for a column would wait for all the inputs that are being read ahead. If
  // registers cannot hold a tile's columns, each lane reads a run of them and the warp caches them in shared
  // memory.
  static constexpr bool caches_columns = columns_that_fit < groups && sizeof(Columns) % 16 == 0 &&
                                         sizeof(Columns) <= run * Epilogue::column_bytes;
  static constexpr int columns_ahead = caches_columns ? 1 : larger(1, smaller(groups, columns_that_fit));
  static constexpr int runs = tile_n / run;
  using Words = Vector<u32, 4>;

  INGOT_DEVICE Words* cache() const {
    return reinterpret_cast<Words*>(shared_memory() + column_cache_ + wave_id() * shared_bytes_per_warp);
  }

  INGOT_DEVICE void fill_cache(int first_column) {
    if (first_column == cached_column_) return;
    cached_column_ = first_column;
    sync_wave();
    if (lane_id() < runs) {
      INGOT_UNROLL
      for (int i = 0; i < sizeof(Columns) / 16; ++i) {
        Words words;
        memcpy(&words, reinterpret_cast<const char*>(columns_[0]) + 16 * i, 16);
        cache()[i * runs + lane_id()] = words;
      }
    }
    sync_wave();
  }

  INGOT_DEVICE void read_cache(Columns& columns, int group) const {
    INGOT_UNROLL
    for (int i = 0; i < sizeof(Columns) / 16; ++i) {
      const Words words = cache()[i * runs + 4 * group + lane_id() % 4];
      memcpy(reinterpret_cast<char*>(columns) + 16 * i, &words, 16);
    }
  }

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
      for (int first = 0; first < tile_n; first += 4 * step) {
        const int within = first + thread * step;
        const int column = first_column - own_column() + within;
        if (within >= tile_n || column >= column_count_) continue;
        INGOT_UNROLL
        for (int r = 0; r < 2 * slabs; ++r) Epilogue::prefetch_inputs(args_, rows[r], column);
      }
    }
  }

  const Arguments& args_;
  const int column_count_;
  const int column_cache_;
  int cached_column_ = -1;
  Rows rows_;
  TileNorm<Epilogue, 2 * slabs> norm_;
  Inputs inputs_[inputs_ahead];
  Columns columns_[columns_ahead];
};
