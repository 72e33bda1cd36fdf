// A GEMM or an implicit GEMM whose time is in its results, on Hopper, and optionally a second GEMM of those
// results: a bottleneck's tail and the next one's head, or a convolution and the 1 by 1 after it.
//
// A block takes tiles of 64 rows for each consumer warpgroup, and walks through its chunks of the columns. A
// tile's inputs stay in shared memory for all of them. Each chunk goes through the generated epilogue and
// kernels/conv/staging.cuh, and then, still in registers, is operand A of the second GEMM. That one's weights
// have their K in the order that this needs. The warpgroups drift apart, so one's epilogue runs under
// another's wgmmas.
//
// Three producer warps each fill a ring by TMA: of inputs, and of either GEMM's weights. Weights that all fit
// their ring are loaded once. The rings' sizes are arguments, so one kernel serves many layers.
//
// Config gives: warpgroups; tile_n, a chunk's columns; is_one_chunk; row_bytes, element_bytes and im2col, of
// the inputs; the type Kept, and panel_bytes; stages_input and stages_result; last_n, which is 0 without a
// second GEMM, and last_run; entry_bytes and last_entry_bytes, for the ColumnCaches, and
// has_constant_columns; is_guarded, unless the first epilogue may run on what does not exist;
// producer_registers, consumer_registers.
#pragma once

#include "kernels/conv/slab_results.cuh"
#include "kernels/conv/staging.cuh"
#include "kernels/hopper_windows.cuh"

struct StagedProblem {
  /// Where buffers start in shared memory, and how many there are.
  struct Buffers {
    int offset;
    int count;
  };

  int m;
  int n;
  int last_n;
  int k_tiles;
  int m_tiles;
  int chunks_per_block;
  Buffers inputs;
  Buffers weights;
  Buffers last_weights;
  /// Counted for each warp.
  Buffers staging;
  int columns_offset;
  int last_columns_offset;
  int barriers_offset;
  /// The blocks that share a tile's columns.
  Divisor slices;
  bool backwards;
  LaterWeights later;
};

/// Any that the kernel has no use for may be another.
struct StagedMaps {
  const Descriptor& inputs;
  const Descriptor& weights;
  const Descriptor& last_weights;
  const Descriptor& residuals;
  const Descriptor& results;
};

constexpr int most_stages = 16;
constexpr int deepest_staging = 4;

/// A software pipeline, and one thread's place in it.
template <int stage_bytes>
struct Ring {
  u32 first;
  int stages;
  Mbarrier barriers;
  /// 0 if the stages are filled only once.
  int flip = 1;
  int stage = 0;
  int parity = 0;

  INGOT_DEVICE u32 address() const { return first + stage * stage_bytes; }
  INGOT_DEVICE Mbarrier full() const { return barriers[stage]; }
  INGOT_DEVICE Mbarrier empty() const { return barriers[most_stages + stage]; }
  INGOT_DEVICE void wait_until_full() const { full().wait(parity); }

  /// The producer may then load the stage.
  INGOT_DEVICE void claim() const {
    empty().wait(parity ^ 1);
    full().arrive_expecting(stage_bytes);
  }

  INGOT_DEVICE void advance() {
    if (++stage == stages) {
      stage = 0;
      parity ^= flip;
    }
  }

  /// For contents that repeat after `period` stages.
  INGOT_DEVICE Ring repeating(int period) const {
    return {first, smaller(stages, period), barriers, period > stages ? 1 : 0};
  }
};

/// `First` keeps what it computes.
template <class Config, class Wgmma, class First, class LastWgmma, class Last>
class StagedGemm {
 public:
  INGOT_DEVICE StagedGemm(const Arguments& args, const StagedProblem& problem, const StagedMaps& maps)
      : args_(args),
        problem_(problem),
        maps_(maps),
        first_tile_(problem.slices.divide(block_id())),
        tile_step_(problem.slices.divide(block_count())),
        first_column_(problem.slices.remainder(block_id()) * problem.chunks_per_block * tile_n),
        chunks_(Config::is_one_chunk
                    ? 1
                    : smaller(problem.chunks_per_block, (problem.n - first_column_ + tile_n - 1) / tile_n)) {}

  INGOT_DEVICE void run(const auto& windows) const {
    pdl_launch_dependents();
    const int warpgroup = warpgroup_id();
    if (thread_id() == consumer_threads) {
      prefetch_descriptor(maps_.weights);
      prefetch_descriptor(maps_.inputs);
      if constexpr (has_last) prefetch_descriptor(maps_.last_weights);
      if constexpr (Config::stages_input) prefetch_descriptor(maps_.residuals);
      if constexpr (Config::stages_result) prefetch_descriptor(maps_.results);
    }
    initialize_barriers();

    if (warpgroup == Config::warpgroups) {
      setmaxnreg_dec<Config::producer_registers>();
      const int warp = shuffle(wave_id(), 0) % 4;
      if (warp == 0 && is_elected()) load_inputs(windows);
      if (warp == 1 && is_elected()) load_weights();
      if (has_last && warp == 2 && is_elected()) load_last_weights();
      if (warp == 0) {
        sync_wave();
        problem_.later.prefetch(block_id(), block_count());
      }
    } else {
      setmaxnreg_inc<Config::consumer_registers>();
      consume(shuffle(wave_id(), 0));
    }
  }

 private:
  using Kept = typename Config::Kept;
  using Words = Vector<u32, 4>;
  static constexpr bool has_last = Config::last_n > 0;
  static constexpr int consumer_threads = Config::warpgroups * warpgroup_threads;
  static constexpr int tile_m = 64 * Config::warpgroups;
  static constexpr int tile_n = Config::tile_n;
  static constexpr int tile_k = Config::row_bytes / Config::element_bytes;
  static constexpr int panel_columns = Config::panel_bytes / sizeof(Kept);
  static constexpr int panels = tile_n / panel_columns;
  /// A thread has a quarter of a panel's row.
  static constexpr int run_columns = panel_columns / 4;
  static constexpr int run_vectors = Config::panel_bytes / 64;
  static constexpr int vector_pieces = 16 / sizeof(Kept) / First::width;
  static constexpr int panel_words = 8 * run_vectors;
  static constexpr int last_panel_bytes = Config::last_n * Config::panel_bytes;

  using InputRing = Ring<tile_m * Config::row_bytes>;
  using WeightRing = Ring<tile_n * Config::row_bytes>;
  using LastRing = Ring<panels * last_panel_bytes>;
  using WarpStaging = Staging<Config::panel_bytes, Config::stages_input, Config::stages_result>;
  using FirstColumns = ColumnCache<First, run_columns, Config::entry_bytes>;
  using LastColumns = ColumnCache<Last, Config::last_run, Config::last_entry_bytes>;
  using Sums = typename First::Result[tile_n / 2];
  using LastSums = typename Last::Result[larger(Config::last_n / 2, 1)];
  using Part = Vector<Kept, First::width>;

  static constexpr int ring_barriers = 2 * most_stages;

  /// Each ring's full and empty ones, and then each warp's for its staging.
  INGOT_DEVICE Mbarrier barriers() const {
    return {shared_address(shared_memory()) + problem_.barriers_offset};
  }

  template <class R>
  INGOT_DEVICE R ring(int number, const StagedProblem::Buffers& buffers) const {
    return {shared_address(shared_memory()) + buffers.offset, buffers.count,
            barriers()[number * ring_barriers]};
  }
  INGOT_DEVICE InputRing input_ring() const { return ring<InputRing>(0, problem_.inputs); }
  INGOT_DEVICE WeightRing weight_ring() const {
    return ring<WeightRing>(1, problem_.weights).repeating(chunks_ * problem_.k_tiles);
  }
  INGOT_DEVICE LastRing last_ring() const {
    return ring<LastRing>(2, problem_.last_weights).repeating(chunks_);
  }

  /// The warps share them out.
  INGOT_DEVICE void initialize_barriers() const {
    constexpr int consumer_warps = 4 * Config::warpgroups;
    const int warp = shuffle(wave_id(), 0);
    if (is_elected()) {
      if (warp < (has_last ? 6 : 4))
        barriers()[warp * most_stages].template initialize_run<most_stages>(warp % 2 == 0 ? 1
                                                                                          : consumer_warps);
      if (Config::stages_input && warp < consumer_warps)
        staging_barriers(warp).template initialize_run<deepest_staging>(1);
    }
    publish_mbarriers<false>();
  }
  INGOT_DEVICE Mbarrier staging_barriers(int warp) const {
    return barriers()[3 * ring_barriers + warp * deepest_staging];
  }

  INGOT_DEVICE int first_row_of(int tile) const {
    return (problem_.backwards ? problem_.m_tiles - 1 - tile : tile) * tile_m;
  }

  INGOT_DEVICE void load_inputs(const auto& windows) const {
    InputRing ring = input_ring();
    pdl_wait();
    INGOT_NO_UNROLL
    for (int tile = first_tile_; tile < problem_.m_tiles; tile += tile_step_) {
      WindowLoader loader(windows, first_row_of(tile), 0);
      INGOT_NO_UNROLL
      for (int k = 0; k < problem_.k_tiles; ++k, ring.advance()) {
        ring.claim();
        if constexpr (Config::im2col) {
          loader.load(ring.address(), ring.full(), maps_.inputs, tile_k);
        } else {
          tma_load(ring.address(), ring.full(), maps_.inputs, k * tile_k, first_row_of(tile));
        }
      }
    }
  }

  /// Calls `load(first_column)` each time that a chunk's weights must pass through the ring.
  template <class Load>
  INGOT_DEVICE void for_each_chunk(bool is_once, const Load& load) const {
    INGOT_NO_UNROLL
    for (int tile = first_tile_; tile < problem_.m_tiles; tile += tile_step_) {
      INGOT_NO_UNROLL
      for (int chunk = 0; chunk < chunks_; ++chunk) load(first_column_ + chunk * tile_n);
      if (is_once) return;
    }
  }

  INGOT_DEVICE void load_weights() const {
    WeightRing ring = weight_ring();
    for_each_chunk(ring.flip == 0, [&](int column) {
      INGOT_NO_UNROLL
      for (int k = 0; k < problem_.k_tiles; ++k, ring.advance()) {
        ring.claim();
        tma_load(ring.address(), ring.full(), maps_.weights, k * tile_k, column);
      }
    });
  }

  INGOT_DEVICE void load_last_weights() const {
    LastRing ring = last_ring();
    for_each_chunk(ring.flip == 0, [&](int column) {
      ring.claim();
      INGOT_UNROLL
      for (int panel = 0; panel < panels; ++panel) {
        tma_load(ring.address() + panel * last_panel_bytes, ring.full(), maps_.last_weights,
                 column + panel * panel_columns, 0);
      }
      ring.advance();
    });
  }

  /// One chunk of the first GEMM. The last one releases the inputs.
  INGOT_DEVICE void multiply(Sums& acc, InputRing& inputs, WeightRing& weights, int warpgroup,
                             bool is_last) const {
    Mbarrier used[2] = {};
    const auto release = [&] {
      if (lane_id() != 0) return;
      if (is_last) used[0].arrive();
      if (weights.flip != 0) used[1].arrive();
    };
    INGOT_NO_UNROLL
    for (int k = 0; k < problem_.k_tiles; ++k, inputs.advance(), weights.advance()) {
      const u64 a =
          wgmma_descriptor<Config::row_bytes>(inputs.address() + warpgroup * 64 * Config::row_bytes);
      const u64 b = wgmma_descriptor<Config::row_bytes>(weights.address());
      weights.wait_until_full();
      inputs.wait_until_full();
      wgmma_fence();
      INGOT_UNROLL
      for (int byte = 0; byte < Config::row_bytes; byte += 32)
        Wgmma::run(acc, a + byte / 16, b + byte / 16, byte > 0 || k > 0);
      wgmma_commit();
      wgmma_wait<1>();
      if (k > 0) release();
      used[0] = inputs.empty();
      used[1] = weights.empty();
    }
    wgmma_wait<0>();
    release();
    pin(acc);
  }

  static INGOT_DEVICE void multiply_last(LastSums& acc, u32 (&a)[panels * panel_words], LastRing& weights,
                                         bool accumulates) {
    constexpr int steps = Config::panel_bytes / 32;
    const u64 b = wgmma_descriptor<Config::panel_bytes>(weights.address());
    weights.wait_until_full();
    pin(a);
    sync_wave();
    wgmma_fence();
    INGOT_UNROLL
    for (int i = 0; i < panels * steps; ++i)
      LastWgmma::run(acc, a + 4 * i, b + (i / steps * last_panel_bytes + i % steps * 32) / 16,
                     accumulates || i > 0);
    wgmma_commit();
    wgmma_wait<0>();
    if (weights.flip != 0 && lane_id() == 0) weights.empty().arrive();
    weights.advance();
    pin(acc);
  }

  /// The warp's rows start at `first`.
  template <class Epilogue>
  INGOT_DEVICE SlabRows<Epilogue> rows_from(int first) const {
    return {args_, [&](int r) { return first + r % 16 < problem_.m ? first + r % 16 : -1; }};
  }

  /// Leaves the panel's results in `kept`, as fragments of operand A. What does not exist is zero.
  INGOT_DEVICE void finish_panel(const typename First::Result* acc, u32* kept, const SlabRows<First>& rows,
                                 int first_column, const WarpStaging& staging) const {
    const int group = static_cast<u32>(first_column - first_column_) / panel_columns;
    const int own_column = first_column + lane_id() % 4 * run_columns;
    const auto column_of = [&](int piece) { return own_column + piece * First::width; };
    typename First::Inputs inputs[2][run_vectors * vector_pieces];
    if constexpr (!Config::stages_input) {
      INGOT_UNROLL
      for (int i = 0; i < 2 * run_vectors * vector_pieces; ++i) {
        const int column = column_of(i / 2);
        inputs[i % 2][i / 2] = First::inputs(args_, rows.starts[i % 2], column < problem_.n ? column : 0);
      }
    }
    staging.open();
    INGOT_UNROLL
    for (int vector = 0; vector < run_vectors; ++vector) {
      if constexpr (Config::stages_input) {
        static_assert(sizeof(typename First::Inputs) * vector_pieces == sizeof(Words));
        INGOT_UNROLL
        for (int r = 0; r < 2; ++r) {
          const Words residual = staging.vector(r, vector);
          memcpy(inputs[r] + vector * vector_pieces, &residual, sizeof(Words));
        }
      }
      Part parts[2][vector_pieces] = {};
      INGOT_UNROLL
      for (int i = 0; i < vector_pieces; ++i) {
        const int piece = vector * vector_pieces + i;
        const typename First::Columns columns = FirstColumns{problem_.columns_offset}.read(group, piece);
        INGOT_UNROLL
        for (int r = 0; r < 2; ++r) {
          typename First::Result results[First::width];
          take_run(results, acc, r, piece * First::width);
          if (!Config::is_guarded || (rows.exist[r] && column_of(piece) < problem_.n))
            First::store(args_, rows.starts[r], column_of(piece), columns, inputs[r][piece], results,
                         parts[r] + i);
        }
      }
      INGOT_UNROLL
      for (int r = 0; r < 2; ++r) {
        Words words;
        memcpy(&words, parts[r], sizeof(Words));
        if constexpr (Config::stages_result) staging.vector(r, vector) = words;
        INGOT_UNROLL
        for (int word = 0; word < 4; ++word) kept[2 * (4 * vector + word) + r] = words.words[word];
      }
    }
  }

  INGOT_DEVICE void store_last(const LastSums& acc, int first_row) const {
    SlabResults<Last, Config::last_n, Config::last_run, Config::last_entry_bytes>(
        args_, rows_from<Last>(first_row), problem_.last_n, {problem_.last_columns_offset})
        .store(acc);
  }

  INGOT_DEVICE void cache_columns() const {
    FirstColumns{problem_.columns_offset}.template fill<consumer_threads>(
        args_, first_column_, smaller(first_column_ + chunks_ * tile_n, problem_.n));
    if constexpr (has_last)
      LastColumns{problem_.last_columns_offset}.template fill<consumer_threads>(args_, 0, problem_.last_n);
    asm volatile("bar.sync 1, %0;" ::"n"(consumer_threads) : "memory");
  }

  INGOT_DEVICE void consume(int warp) const {
    const int depth = problem_.staging.count;
    WarpStaging staging(problem_.staging.offset + warp * depth * WarpStaging::buffer_bytes, depth,
                        staging_barriers(warp));
    auto next_panel = [&, tile = first_tile_, panel = 0](PanelCorner& corner) mutable {
      if (tile >= problem_.m_tiles) return false;
      corner = {first_row_of(tile) + 16 * warp, first_column_ + panel * panel_columns};
      if (++panel == chunks_ * panels) {
        panel = 0;
        tile += tile_step_;
      }
      return true;
    };
    if constexpr (Config::has_constant_columns) cache_columns();
    pdl_wait();
    staging.begin(maps_.residuals, next_panel);
    if constexpr (!Config::has_constant_columns) cache_columns();

    InputRing inputs = input_ring();
    WeightRing weights = weight_ring();
    LastRing last_weights = last_ring();
    INGOT_NO_UNROLL
    for (int tile = first_tile_; tile < problem_.m_tiles; tile += tile_step_) {
      const int first_row = first_row_of(tile) + 16 * warp;
      const SlabRows<First> rows = rows_from<First>(first_row);
      const InputRing tile_inputs = inputs;
      LastSums last_acc;
      INGOT_NO_UNROLL
      for (int chunk = 0; chunk < (Config::is_one_chunk ? 1 : chunks_); ++chunk) {
        Sums acc;
        inputs = tile_inputs;
        multiply(acc, inputs, weights, warp / 4, chunk + 1 == chunks_);
        u32 kept[panels * panel_words];
        INGOT_UNROLL
        for (int panel = 0; panel < panels; ++panel) {
          const int column = first_column_ + chunk * tile_n + panel * panel_columns;
          finish_panel(acc + panel * panel_columns / 2, kept + panel * panel_words, rows, column, staging);
          staging.close(maps_.results, {first_row, column}, maps_.residuals, next_panel);
        }
        if constexpr (has_last) multiply_last(last_acc, kept, last_weights, chunk > 0);
      }
      if constexpr (has_last) store_last(last_acc, first_row);
    }
    staging.end();
  }

  const Arguments& args_;
  const StagedProblem problem_;
  const StagedMaps maps_;
  const int first_tile_;
  const int tile_step_;
  const int first_column_;
  const int chunks_;
};
