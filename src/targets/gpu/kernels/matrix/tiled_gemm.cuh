// The body of every tiled matmul and convolution. A block takes one tile of the result, over all or a part of
// the depth. Operands arrive through a ring of stages in shared memory.
//
// Config gives:
//   Index, Unit                       the type of offsets, and the matrix unit (see
//   kernels/matrix/unit_fma.cuh); rows, columns, depth, stages      the tile and the ring; waves_m, waves_n,
//   waves_k         how the waves divide a stage; constant_b                        whether the right operand
//   can be read before earlier kernels finish; prefetch_b                        whether the cache is asked
//   for more of it than the stages hold; grouped                            whether batches are a
//   convolution's groups, side by side in the result; may_split                         whether the grid's
//   third axis may divide the depth; early_epilogue                    whether the epilogue's first loads
//   start before the product; packed_sums                       whether the sums take no padding in shared
//   memory.
#pragma once

#include "kernels/matrix/strided_matrix.cuh"
#include "kernels/matrix/tile_sums.cuh"

/// The grid is (batches * row tiles * band, bands, splits). A band is a few columns of tiles that run
/// together, so that both operands stay in the cache.
template <class Index>
struct GemmShape {
  Index rows;
  Index columns;
  Index depth;
  Divisor band;
  Divisor row_tiles;
  /// A multiple of the tile's depth.
  Index split_depth;
  /// For each tile of the grid, a tile of sums for each split, and a counter.
  void* partials;
  int* counters;
  bool backwards;

  /// How many tiles of the batch's rows start before this block's.
  INGOT_DEVICE int row_turn() const { return row_tiles.remainder(band.divide(block_id())); }
  INGOT_DEVICE int row_tile() const { return backwards ? row_tiles.value - 1 - row_turn() : row_turn(); }
  INGOT_DEVICE int batch() const { return row_tiles.divide(band.divide(block_id())); }
};

template <class Config, class Epilogue, class SourceA, class SourceB>
class TiledGemm {
 public:
  using Index = typename Config::Index;

  static INGOT_DEVICE void run(const Arguments& args, const GemmShape<Index>& shape, const SourceA& a,
                               const SourceB& b) {
    pdl_launch_dependents();
    const Index row = static_cast<Index>(shape.row_tile()) * Config::rows;
    const Index column =
        (static_cast<Index>(block_id(1)) * shape.band.value + shape.band.remainder(block_id())) *
        Config::columns;
    if (column >= shape.columns) return pdl_wait();
    const int rows = static_cast<int>(smaller<Index>(shape.rows - row, Config::rows));
    const int columns = static_cast<int>(smaller<Index>(shape.columns - column, Config::columns));
    const Index begin = Config::may_split ? block_id(2) * shape.split_depth : 0;
    const Index end =
        Config::may_split ? smaller<Index>(begin + shape.split_depth, shape.depth) : shape.depth;
    const int tiles = static_cast<int>((end - begin + Config::depth - 1) / Config::depth);

    Results results(args, {Config::grouped ? 0 : shape.batch(), row,
                           Config::grouped ? shape.batch() * shape.columns + column : column, rows, columns});
    if constexpr (!Config::constant_b) pdl_wait();
    LoaderA loader_a(a, {row, rows, begin, end});
    LoaderB loader_b(b, {column, columns, begin, end});
    fill_stages(loader_a, loader_b, tiles, shape.row_turn() == 0);
    if constexpr (Config::early_epilogue) results.begin();

    Unit unit;
    if (!spares_idle_waves || (wave_row() < rows && wave_column() < columns)) {
      multiply<true>(unit, loader_a, loader_b, tiles);
    } else if constexpr (spares_idle_waves) {
      multiply<false>(unit, loader_a, loader_b, tiles);
    }
    if constexpr (!Config::early_epilogue) results.begin();
    sync_block();
    Sums::write_wave(unit, wave_slice(), wave_row(), wave_column());
    sync_block();
    if constexpr (Config::may_split) {
      const int splits = block_count(2);
      const int tile = block_id(1) * block_count(0) + block_id(0);
      auto* partials =
          static_cast<typename Unit::Sum*>(shape.partials) + tile * splits * Config::rows * Config::columns;
      if (splits > 1 &&
          !join_splits<Sums, threads>(partials, shape.counters + tile, block_id(2), splits, rows))
        return;
    }
    results.finish();
  }

 private:
  template <class Source, int extent>
  using TileOf =
      SharedTile<typename Source::Access::Type, extent, Config::depth, Source::Access::depth_fastest>;

  static constexpr int stages = Config::stages;
  static constexpr int threads = Config::waves_m * Config::waves_n * Config::waves_k * wave_size;
  static constexpr int wave_rows = Config::rows / Config::waves_m;
  static constexpr int wave_columns = Config::columns / Config::waves_n;
  static constexpr int wave_depth = Config::depth / Config::waves_k;
  using TileA = TileOf<SourceA, Config::rows>;
  using TileB = TileOf<SourceB, Config::columns>;
  using LoaderA = typename SourceA::template Loader<TileA, threads>;
  using LoaderB = typename SourceB::template Loader<TileB, threads>;
  using Unit = typename Config::template Unit<TileA, TileB, wave_rows, wave_columns>;
  using Sums =
      SharedSums<typename Unit::Sum, Config::rows, Config::columns, Config::waves_k, Config::packed_sums>;
  using Results = TileEpilogue<Epilogue, Sums, threads, Index>;
  static constexpr int stage_bytes = TileA::bytes + TileB::bytes;
  static constexpr int steps = wave_depth / Unit::step;
  /// In a large tile at the edge, the waves that have no results only load, and leave the unit to the others.
  static constexpr bool spares_idle_waves = Config::rows * Config::columns >= 128 * 128;
  static_assert(stages >= 2 && steps >= 2 && steps % 2 == 0);

  static INGOT_DEVICE int wave_row() {
    return static_cast<unsigned>(wave_id()) / Config::waves_n % Config::waves_m * wave_rows;
  }
  static INGOT_DEVICE int wave_column() {
    return static_cast<unsigned>(wave_id()) % Config::waves_n * wave_columns;
  }
  static INGOT_DEVICE int wave_slice() {
    return static_cast<unsigned>(wave_id()) / (Config::waves_m * Config::waves_n) % Config::waves_k;
  }

  /// Starts loading every stage but the last. Weights go first, while earlier kernels may still be running.
  /// No stage past `tiles` is ever touched, so a short product needs less shared memory.
  static INGOT_DEVICE void fill_stages(LoaderA& a, LoaderB& b, int tiles, bool is_first_row) {
    INGOT_NO_UNROLL
    for (int stage = 0; stage < smaller(stages - 1, tiles); ++stage) {
      b.copy(stage * stage_bytes + TileA::bytes);
      b.advance();
    }
    if constexpr (Config::prefetch_b) {
      // Enough for a small layer's weights, and too little to push anything out of the cache.
      constexpr int most_bytes = 128 * 1024;
      if (is_first_row) b.prefetch_tiles(smaller(tiles - (stages - 1), most_bytes / TileB::bytes));
    }
    if constexpr (Config::constant_b) pdl_wait();
    INGOT_NO_UNROLL
    for (int stage = 0; stage < stages - 1; ++stage) {
      if (stage < tiles) {
        a.copy(stage * stage_bytes);
        a.advance();
      }
      commit_copies();
    }
  }

  /// Stands in for a tile in registers, for a loader that needs none.
  template <class Loader>
  struct Unfetched {
    const Loader* loader;
    INGOT_DEVICE void store(int tile) const { loader->copy(tile); }
  };

  /// Without asynchronous copies, a tile waits in registers while the one before it is multiplied.
  template <class Loader>
  static INGOT_DEVICE auto fetched(const Loader& loader) {
    if constexpr (!has_async_copies && requires { loader.fetched(); }) {
      return loader.fetched();
    } else {
      return Unfetched<Loader>{&loader};
    }
  }

  /// While one step is multiplied, the next moves into registers, and a part of a later tile into the stage
  /// that the last barrier freed.
  template <bool has_results>
  static INGOT_DEVICE void multiply(Unit& unit, LoaderA& a, LoaderB& b, int tiles_left) {
    const int start_a = opaque(Unit::Left::start(wave_row(), wave_slice() * wave_depth));
    const int start_b = opaque(Unit::Right::start(wave_column(), wave_slice() * wave_depth));
    typename Unit::Left left[2];
    typename Unit::Right right[2];
    int reading = 0;
    int writing = (stages - 1) * stage_bytes;
    const auto load_step = [&](int step) {
      if constexpr (!has_results) return;
      left[step % 2].load(reading, start_a, step * Unit::step);
      right[step % 2].load(reading + TileA::bytes, start_b, step * Unit::step);
    };

    wait_for_copies<stages - 2>();
    sync_block();
    auto next_a = fetched(a);
    auto next_b = fetched(b);
    load_step(0);
    INGOT_NO_UNROLL
    do {
      INGOT_UNROLL
      for (int step = 0; step < steps - 1; ++step) {
        load_step(step + 1);
        if (has_async_copies && tiles_left >= stages) {
          a.copy(writing, step, steps - 1);
          b.copy(writing + TileA::bytes, step, steps - 1);
        }
        if constexpr (has_results) unit.add(left[step % 2], right[step % 2]);
      }
      if (!has_async_copies && tiles_left >= stages) {
        next_a.store(writing);
        next_b.store(writing + TileA::bytes);
      }
      commit_copies();
      a.advance();
      b.advance();
      writing = reading;
      if (tiles_left > 1) reading = reading == (stages - 1) * stage_bytes ? 0 : reading + stage_bytes;
      wait_for_copies<stages - 2>();
      sync_block();
      next_a = fetched(a);
      next_b = fetched(b);
      load_step(0);
      if constexpr (has_results) unit.add(left[1], right[1]);
    } while (--tiles_left > 0);
  }
};

template <class Config, class Epilogue, class SourceA, class SourceB>
INGOT_DEVICE void tiled_gemm(const Arguments& args, const GemmShape<typename Config::Index>& shape,
                             const SourceA& a, const SourceB& b) {
  TiledGemm<Config, Epilogue, SourceA, SourceB>::run(args, shape, a, b);
}
