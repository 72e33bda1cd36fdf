// The portable tiled GEMM, which runs matmuls and implicit-GEMM convolutions. A block computes one M by N
// tile, over all of K or, with split-K, a part of it. The mainloop is a software pipeline: later K tiles are
// copied into stages of swizzled shared memory while the tensor cores multiply this one, from fragments that
// are double-buffered in registers. Operand loaders and the MMA are template arguments, so one mainloop
// serves every layout and chip.
//
// Config gives:
//   Index                      the type of offsets;
//   Mma                        the wave-level MMA: see kernels/matrix/mma_simt.cuh;
//   tile_m, tile_n, tile_k     the block's tile;
//   stages                     of the pipeline;
//   waves_m, waves_n, waves_k  how the waves divide the tile;
//   constant_b                 whether B can be read before the PDL wait;
//   prefetch_b                 whether more of B than the stages hold is prefetched into the cache;
//   grouped                    whether batches are a convolution's groups, side by side in the result;
//   may_split                  whether the grid's third axis may divide K;
//   early_epilogue             whether the epilogue's first loads start before the mainloop;
//   packed_accumulators        whether the accumulators take no padding in shared memory;
//   in_rounds                  present if they pass through it a part at a time;
//   ping_pong                  present if the MMA's own mainloop is to run two teams of waves in turns.
#pragma once

#include "kernels/matrix/accumulators.cuh"
#include "kernels/matrix/strided_matrix.cuh"

/// The grid is (batches * m_tiles * band, bands, splits). Tiles are rasterised in bands: a band is a few
/// columns of tiles that run together, so that both operands stay in L2.
template <class Index>
struct GemmShape {
  Index m;
  Index n;
  Index k;
  Divisor band;
  Divisor m_tiles;
  /// A multiple of `tile_k`.
  Index k_per_split;
  /// For each tile of the grid, a tile of accumulators for each split, and a counter.
  void* partials;
  int* counters;
  bool backwards;
  /// Whether each die takes a run of neighbouring tiles, which then share its L2 cache.
  bool by_die = false;

  /// This block's place along the grid's first axis.
  INGOT_DEVICE int block() const {
    if (dies == 1 || !by_die) return block_id();
    // About as many as run at once.
    constexpr unsigned together = 32 * dies;
    const unsigned number = block_id() % together;
    const unsigned first = block_id() - number;
    const unsigned count = smaller(block_count() - first, together);
    const unsigned die = number % dies;
    return first + die * (count / dies) + smaller(die, count % dies) + number / dies;
  }
  /// How many of the batch's tiles along M start before this block's.
  INGOT_DEVICE int m_order() const { return m_tiles.remainder(band.divide(block())); }
  INGOT_DEVICE int m_tile() const { return backwards ? m_tiles.value - 1 - m_order() : m_order(); }
  INGOT_DEVICE int batch() const { return m_tiles.divide(band.divide(block())); }
};

template <class Config, class Epilogue, class SourceA, class SourceB>
class TiledGemm {
 public:
  using Index = typename Config::Index;

  static INGOT_DEVICE void run(const Arguments& args, const GemmShape<Index>& shape, const SourceA& a,
                               const SourceB& b) {
    pdl_launch_dependents();
    const Index row = static_cast<Index>(shape.m_tile()) * Config::tile_m;
    const Index column =
        (static_cast<Index>(block_id(1)) * shape.band.value + shape.band.remainder(shape.block())) *
        Config::tile_n;
    if (column >= shape.n) return pdl_wait();
    const int rows = static_cast<int>(smaller<Index>(shape.m - row, Config::tile_m));
    const int columns = static_cast<int>(smaller<Index>(shape.n - column, Config::tile_n));
    const Index begin = Config::may_split ? block_id(2) * shape.k_per_split : 0;
    const Index end = Config::may_split ? smaller<Index>(begin + shape.k_per_split, shape.k) : shape.k;
    const int k_tiles = static_cast<int>((end - begin + Config::tile_k - 1) / Config::tile_k);

    const ResultRange<Index> range{Config::grouped ? 0 : shape.batch(), row,
                                   Config::grouped ? shape.batch() * shape.n + column : column, rows,
                                   columns};
    Results results(args, range);
    if constexpr (!Config::constant_b || mma_has_mainloop) pdl_wait();
    LoaderA loader_a(a, {row, rows, begin, end});
    LoaderB loader_b(b, {column, columns, begin, end});
    if constexpr (!mma_has_mainloop) fill_pipeline(loader_a, loader_b, k_tiles, shape.m_order() == 0);
    if constexpr (Config::early_epilogue) results.begin();

    Mma mma;
    if constexpr (mma_has_mainloop) {
      mma.template mainloop<stages, steps, requires { Config::ping_pong; }>(
          loader_a, loader_b, Mma::FragmentA::start(wave_row(), wave_slice() * wave_tile_k),
          Mma::FragmentB::start(wave_column(), wave_slice() * wave_tile_k), k_tiles);
    } else if (!spares_idle_waves || (wave_row() < rows && wave_column() < columns)) {
      mainloop<true>(mma, loader_a, loader_b, k_tiles);
    } else if constexpr (spares_idle_waves) {
      mainloop<false>(mma, loader_a, loader_b, k_tiles);
    }
    if constexpr (in_rounds) return store_in_rounds(args, mma, range);
    if constexpr (!Config::early_epilogue) results.begin();
    sync_block();
    Accumulators::write_wave(mma, wave_slice(), wave_row(), wave_column());
    sync_block();
    if constexpr (Config::may_split) {
      const int splits = block_count(2);
      const int tile = block_id(1) * block_count(0) + block_id(0);
      auto* partials = static_cast<typename Mma::Accumulator*>(shape.partials) +
                       tile * splits * Config::tile_m * Config::tile_n;
      if (splits > 1 &&
          !reduce_split_k<Accumulators, threads>(partials, shape.counters + tile, block_id(2), splits, rows))
        return;
    }
    results.finish();
  }

 private:
  template <class Source, int extent>
  using TileOf = SharedTile<typename Source::Access::Type, extent, Config::tile_k, Source::Access::k_major>;

  static constexpr int stages = Config::stages;
  static constexpr int threads = Config::waves_m * Config::waves_n * Config::waves_k * wave_size;
  static constexpr int wave_tile_m = Config::tile_m / Config::waves_m;
  static constexpr int wave_tile_n = Config::tile_n / Config::waves_n;
  static constexpr int wave_tile_k = Config::tile_k / Config::waves_k;
  using TileA = TileOf<SourceA, Config::tile_m>;
  using TileB = TileOf<SourceB, Config::tile_n>;
  using Mma = typename Config::template Mma<TileA, TileB, wave_tile_m, wave_tile_n>;
  using LoaderA = typename SourceA::template Loader<typename StoredTile<Mma, TileA>::Type, threads>;
  using LoaderB = typename SourceB::template Loader<typename StoredTile<Mma, TileB>::Type, threads>;
  static constexpr bool mma_has_mainloop = requires { Mma::has_mainloop; };
  static constexpr bool in_rounds = requires { Config::in_rounds; };
  using Accumulators = SharedAccumulators<typename Mma::Accumulator, in_rounds ? wave_tile_m : Config::tile_m,
                                          Config::tile_n, Config::waves_k, Config::packed_accumulators>;
  using Results = TileEpilogue<Epilogue, Accumulators, threads, Index>;
  static constexpr int stage_bytes = TileA::bytes + TileB::bytes;
  static constexpr int steps = wave_tile_k / Mma::step;
  /// In a large tile at the edge, the waves that have no results only load, and leave the tensor cores to the
  /// others.
  static constexpr bool spares_idle_waves = Config::tile_m * Config::tile_n >= 128 * 128;
  static_assert(mma_has_mainloop ? steps >= 1 : stages >= 2 && steps >= 2 && steps % 2 == 0);
  static_assert(!in_rounds || (Config::waves_k == 1 && !Config::may_split && !Config::early_epilogue));

  static INGOT_DEVICE int wave_row() {
    return static_cast<unsigned>(wave_id()) / Config::waves_n % Config::waves_m * wave_tile_m;
  }
  static INGOT_DEVICE int wave_column() {
    return static_cast<unsigned>(wave_id()) % Config::waves_n * wave_tile_n;
  }
  static INGOT_DEVICE int wave_slice() {
    return static_cast<unsigned>(wave_id()) / (Config::waves_m * Config::waves_n) % Config::waves_k;
  }

  /// The pipeline's prologue: starts loading every stage but the last. Constant weights go first, before the
  /// PDL wait. No stage past `k_tiles` is ever touched, so a short K needs less shared memory.
  static INGOT_DEVICE void fill_pipeline(LoaderA& a, LoaderB& b, int k_tiles, bool is_first_row) {
    INGOT_NO_UNROLL
    for (int stage = 0; stage < smaller(stages - 1, k_tiles); ++stage) {
      b.copy(stage * stage_bytes + TileA::bytes);
      b.advance();
    }
    if constexpr (Config::prefetch_b) {
      // Enough for a small layer's weights, and too little to push anything out of the cache.
      constexpr int most_bytes = 128 * 1024;
      if (is_first_row) b.prefetch_tiles(smaller(k_tiles - (stages - 1), most_bytes / TileB::bytes));
    }
    if constexpr (Config::constant_b) pdl_wait();
    INGOT_NO_UNROLL
    for (int stage = 0; stage < stages - 1; ++stage) {
      if (stage < k_tiles) {
        a.copy(stage * stage_bytes);
        a.advance();
      }
      commit_copies();
    }
  }

  /// For a tile whose accumulators would take too much shared memory: one row of waves leaves at a time.
  static INGOT_DEVICE void store_in_rounds(const Arguments& args, Mma& mma, const ResultRange<Index>& range) {
    INGOT_NO_UNROLL
    for (int first = 0; first < range.rows; first += wave_tile_m) {
      Results results(args, {range.batch, range.first_row + first, range.first_column,
                             smaller(range.rows - first, wave_tile_m), range.columns});
      sync_tiles();
      if (wave_row() == first) Accumulators::write_wave(mma, 0, 0, wave_column());
      results.begin();
      sync_tiles();
      results.finish();
    }
  }

  /// While one step is multiplied, the next one's fragments load into registers, and a part of a later K tile
  /// into the stage that the last barrier freed.
  template <bool has_results>
  static INGOT_DEVICE void mainloop(Mma& mma, LoaderA& a, LoaderB& b, int k_tiles_left) {
    const int start_a = opaque(Mma::FragmentA::start(wave_row(), wave_slice() * wave_tile_k));
    const int start_b = opaque(Mma::FragmentB::start(wave_column(), wave_slice() * wave_tile_k));
    typename Mma::FragmentA left[2];
    typename Mma::FragmentB right[2];
    int reading = 0;
    int writing = (stages - 1) * stage_bytes;
    const auto load_step = [&](int step) {
      if constexpr (!has_results) return;
      left[step % 2].load(reading, start_a, step * Mma::step);
      right[step % 2].load(reading + TileA::bytes, start_b, step * Mma::step);
    };

    wait_for_copies<stages - 2>();
    sync_block();
    auto next_a = fetch_tile(a);
    auto next_b = fetch_tile(b);
    load_step(0);
    INGOT_NO_UNROLL
    do {
      INGOT_UNROLL
      for (int step = 0; step < steps - 1; ++step) {
        load_step(step + 1);
        if (has_async_copies && k_tiles_left >= stages) {
          a.copy(writing, step, steps - 1);
          b.copy(writing + TileA::bytes, step, steps - 1);
        }
        if constexpr (has_results) mma.add(left[step % 2], right[step % 2]);
      }
      if (!has_async_copies && k_tiles_left >= stages) {
        next_a.store(writing);
        next_b.store(writing + TileA::bytes);
      }
      commit_copies();
      a.advance();
      b.advance();
      writing = reading;
      if (k_tiles_left > 1) reading = reading == (stages - 1) * stage_bytes ? 0 : reading + stage_bytes;
      wait_for_copies<stages - 2>();
      sync_block();
      next_a = fetch_tile(a);
      next_b = fetch_tile(b);
      load_step(0);
      if constexpr (has_results) mma.add(left[1], right[1]);
    } while (--k_tiles_left > 0);
  }
};

template <class Config, class Epilogue, class SourceA, class SourceB>
INGOT_DEVICE void tiled_gemm(const Arguments& args, const GemmShape<typename Config::Index>& shape,
                             const SourceA& a, const SourceB& b) {
  TiledGemm<Config, Epilogue, SourceA, SourceB>::run(args, shape, a, b);
}
