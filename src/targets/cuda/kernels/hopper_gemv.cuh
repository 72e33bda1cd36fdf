// A few rows by large weights, on Hopper, as in decoding. Reading the weights once is the bound, so they take
// the long side of the wgmma: 64 of their columns are operand A, and the rows are operand B, from 8 wide.
// 16-bit weights go straight from shared memory, and codes are decoded in registers.
//
// One producer warp streams the weights by TMA, and their scales with them. It fills the pipeline before the
// PDL wait, so memory stays busy while the small kernels between two GEMMs run. The blocks of a cluster share
// K, and add their sums in a fixed order through distributed shared memory.
//
// A GroupedMatMul has a cluster for each row and tile of columns. It looks through the indices for the rows
// that share its matrix. The first of every `tile_m` of them takes those rows, and the others leave.
//
// Config gives tile_m; the consumer `warpgroups`, each with `slabs` of 64 columns, of which the block uses
// `width`; `stages`, each with `panels` of 64 along K; the weights' `bits`; `pipeline_bytes`; whether it is
// `grouped`; and the `group_bytes` that a slab has for each `span` of K that shares a scale. For codes it
// also gives Access, as for EncodedWeights, and whether it `scales_codes`, or has `one_group`. Otherwise each
// span's sums are scaled.
#pragma once

#include "kernels/hopper_codes.cuh"

struct GemvProblem {
  int m;
  int n;
  int k_tiles;
  /// For a GroupedMatMul, the rows.
  Divisor m_tiles;
  Divisor n_tiles;
  /// How many adjacent rows of a GroupedMatMul read the same activations.
  Divisor repeats;
  const i64* indices;
  /// [matrices, slabs, groups, group_bytes]: see `packed_groups`.
  const u8* scales;
  int slabs;
  int groups;
  Divisor tiles_per_group;
};

template <class Config, class Wgmma, class Epilogue>
class HopperGemv {
 public:
  INGOT_DEVICE HopperGemv(const Arguments& args, const GemvProblem& problem)
      : args_(args), problem_(problem) {
    const int tile = cluster_id();
    const int m_tile = Config::grouped ? problem.n_tiles.divide(tile) : problem.m_tiles.remainder(tile);
    column_ = width * (Config::grouped ? problem.n_tiles.remainder(tile) : problem.m_tiles.divide(tile));
    row_ = Config::grouped ? m_tile : m_tile * tile_m;
    rows_ = smaller(problem.m - row_, tile_m);
    first_k_tile_ = static_cast<u32>(problem.k_tiles * cluster_rank()) / cluster_size();
    k_tile_count_ = static_cast<u32>(problem.k_tiles * (cluster_rank() + 1)) / cluster_size() - first_k_tile_;
  }

  INGOT_DEVICE void run(const Descriptor& inputs, const Descriptor& weights) {
    pdl_launch_dependents();
    const bool is_producer = warpgroup_id() == Config::warpgroups;
    if (is_producer) {
      if (lane_id() == 0) {
        prefetch_descriptor(weights);
        prefetch_descriptor(inputs);
      }
      if (lane_id() < stages) {
        full()[lane_id()].initialize(1);
        empty()[lane_id()].initialize(4 * Config::warpgroups);
      }
      if constexpr (Config::grouped) find_rows();
    }
    publish_mbarriers<false>();
    if constexpr (Config::grouped) {
      rows_ = routes()[tile_m];
      matrix_ = routes()[tile_m + 1];
      if (rows_ == 0) return;
    }
    if (is_producer) {
      produce(inputs, weights);
    } else {
      consume();
    }
  }

 private:
  static constexpr int tile_m = Config::tile_m;
  static constexpr int slabs = Config::slabs;
  static constexpr int panels = Config::panels;
  static constexpr int stages = Config::stages;
  static constexpr int consumer_threads = Config::warpgroups * warpgroup_threads;
  static constexpr int tile_n = 64 * slabs * Config::warpgroups;
  static constexpr int width = Config::width;
  static constexpr int tile_k = 64 * panels;
  static constexpr int row_bytes = tile_k * Config::bits / 8;
  static constexpr int weight_bytes = tile_n * row_bytes;
  static constexpr int panel_bytes = tile_m * 128;
  static constexpr int stage_bytes = weight_bytes + panels * panel_bytes;
  /// The scales of a stage lie after all the stages' weights, slab by slab.
  static constexpr int slab_scale_bytes = tile_k / Config::span * Config::group_bytes;
  static constexpr int scale_bytes = tile_n / 64 * slab_scale_bytes;
  /// In floats. The padding spreads a warp's stores over the banks.
  static constexpr int pitch = tile_n + 4;
  /// Sum i of a thread is in column i / 2 % 2 of its two, and in row i / 4 * 8 + i % 2 after its first.
  using Sums = float[slabs][tile_m / 2];

  static INGOT_DEVICE u32 stage_at(int stage) {
    return shared_address(shared_memory()) + stage * stage_bytes;
  }
  static INGOT_DEVICE Mbarrier full() { return {stage_at(0) + Config::pipeline_bytes}; }
  static INGOT_DEVICE Mbarrier empty() { return full()[stages]; }
  /// The rows of a GroupedMatMul's tile, and then their number and their matrix.
  static INGOT_DEVICE int* routes() {
    return reinterpret_cast<int*>(shared_memory() + Config::pipeline_bytes + 16 * stages);
  }
  static INGOT_DEVICE int scales_at(int stage) { return stages * stage_bytes + stage * scale_bytes; }
  /// Within the tile. A thread's other column lies 8 on.
  static INGOT_DEVICE int own_column(int slab) {
    return (wave_id() / 4 * slabs + slab) * 64 + wave_id() % 4 * 16 + lane_id() / 4;
  }

  INGOT_DEVICE void find_rows() const {
    pdl_wait();
    constexpr int at_once = 8;
    const int matrix = static_cast<int>(problem_.indices[row_]);
    int earlier = 0;
    int found = 0;
    for (int first = lane_id(); first - lane_id() < problem_.m; first += 32 * at_once) {
      int matrices[at_once];
      INGOT_UNROLL
      for (int i = 0; i < at_once; ++i)
        matrices[i] = first + 32 * i < problem_.m ? static_cast<int>(problem_.indices[first + 32 * i]) : -1;
      INGOT_UNROLL
      for (int i = 0; i < at_once; ++i) {
        const int row = first + 32 * i;
        earlier += __popc(__ballot_sync(~0U, matrices[i] == matrix && row < row_));
        const u32 later = __ballot_sync(~0U, matrices[i] == matrix && row >= row_);
        const int place = found + __popc(later & ((1U << lane_id()) - 1));
        if ((later >> lane_id() & 1) != 0 && place < tile_m) routes()[place] = row;
        found += __popc(later);
      }
    }
    if (lane_id() != 0) return;
    routes()[tile_m] = earlier % tile_m == 0 ? smaller(found, tile_m) : 0;
    routes()[tile_m + 1] = matrix;
  }

  /// In a GroupedMatMul, each lane loads a row of activations.
  INGOT_DEVICE void produce(const Descriptor& inputs, const Descriptor& weights) const {
    static_assert(!Config::grouped || tile_m <= 32);
    constexpr int k_step = Config::bits == 4 ? tile_k / 2 : tile_k;
    const int lane = lane_id();
    if (!Config::grouped && lane > 0) return;
    const int line = matrix_ * problem_.n + column_;
    const int row = !Config::grouped ? row_ : lane < rows_ ? problem_.repeats.divide(routes()[lane]) : -1;
    const int bytes = width * row_bytes + scale_bytes + panels * 128 * (Config::grouped ? rows_ : tile_m);
    const u8* const scales = problem_.scales + static_cast<i64>(matrix_ * problem_.slabs + column_ / 64) *
                                                   problem_.groups * Config::group_bytes;
    const auto load_weights = [&](int stage, int i) {
      if (lane > 0) return;
      full()[stage].arrive_expecting(bytes);
      tma_load(stage_at(stage), full()[stage], weights, (first_k_tile_ + i) * k_step, line);
      if constexpr (scale_bytes > 0) {
        const int group = Config::span < tile_k ? (first_k_tile_ + i) * (tile_k / Config::span)
                                                : problem_.tiles_per_group.divide(first_k_tile_ + i);
        INGOT_UNROLL
        for (int slab = 0; slab < tile_n / 64; ++slab) {
          bulk_load(stage_at(0) + scales_at(stage) + slab * slab_scale_bytes, full()[stage],
                    scales + (slab * problem_.groups + group) * Config::group_bytes, slab_scale_bytes);
        }
      }
    };

    const int preloaded = Config::grouped ? 0 : smaller(stages, k_tile_count_);
    for (int i = 0; i < preloaded; ++i) load_weights(i, i);
    pdl_wait();
    PipelineState<stages> pipeline;
    INGOT_NO_UNROLL
    for (int i = 0; i < k_tile_count_; ++i, pipeline.advance()) {
      if (i >= preloaded) {
        empty()[pipeline.stage].wait(pipeline.parity ^ 1);
        load_weights(pipeline.stage, i);
      }
      if constexpr (Config::grouped) sync_wave();
      if (row < 0) continue;
      INGOT_UNROLL
      for (int panel = 0; panel < panels; ++panel) {
        tma_load(stage_at(pipeline.stage) + weight_bytes + panel * panel_bytes + lane * 128,
                 full()[pipeline.stage], inputs, (first_k_tile_ + i) * tile_k + panel * 64, row);
      }
    }
  }

  static INGOT_DEVICE void release(int stage) {
    if (lane_id() == 0) empty()[stage].arrive();
  }

  static INGOT_DEVICE void await_sums(Sums& sums) {
    wgmma_wait<0>();
    INGOT_UNROLL
    for (int slab = 0; slab < slabs; ++slab) pin(sums[slab]);
  }

  INGOT_DEVICE void mainloop(Sums& sums) const
    requires(Config::bits == 16)
  {
    PipelineState<stages> pipeline;
    INGOT_NO_UNROLL
    for (int i = 0; i < k_tile_count_; ++i, pipeline.advance()) {
      const u64 a = wgmma_descriptor<128>(stage_at(pipeline.stage) + warpgroup_id() * slabs * 64 * 128);
      const u64 b = wgmma_descriptor<128>(stage_at(pipeline.stage) + weight_bytes);
      full()[pipeline.stage].wait(pipeline.parity);
      wgmma_fence();
      INGOT_UNROLL
      for (int step = 0; step < 4 * slabs; ++step)
        Wgmma::run(sums[step % slabs], a + step % slabs * 512 + step / slabs * 2, b + step / slabs * 2,
                   step >= slabs || i > 0);
      wgmma_commit();
      // Memory is the bound, so it pays to give the stage back at once.
      await_sums(sums);
      release(pipeline.stage);
    }
  }

  /// The address of 16 bytes of a column's codes, as TMA has swizzled them.
  static INGOT_DEVICE u32 codes_at(int stage, int column, int piece) {
    return stage_at(stage) + column * row_bytes +
           16 * (piece ^ (column * row_bytes / 128 % (row_bytes / 16)));
  }

  /// Operand A for the four wgmmas of a panel. `before(k)` comes before each 32 codes, with their place in
  /// the stage.
  template <class Decoder, class Before>
  static INGOT_DEVICE void decode_panel(u32 (&a)[16], Decoder (&decoders)[2], int stage, int slab, int panel,
                                        Before before) {
    if constexpr (Config::bits == 4) {
      u32 words[4];
      const int column = own_column(slab) - lane_id() / 4 + lane_id() % 16;
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                   : "r"(codes_at(stage, column, 2 * panel + lane_id() / 16)));
      INGOT_UNROLL
      for (int i = 0; i < 16; ++i) {
        if (i % 8 == 0) before(64 * panel + 4 * i);
        a[i] = decoders[i % 2].from_nibbles(words[i / 8 * 2 + i % 2], i / 2 % 4);
      }
    } else {
      INGOT_UNROLL
      for (int i = 0; i < 16; ++i) {
        if (i % 8 == 0) before(64 * panel + 4 * i);
        const u32 piece = codes_at(stage, own_column(slab) + i % 2 * 8, 4 * panel + i / 4);
        u32 word;
        asm volatile("ld.shared.b32 %0, [%1];"
                     : "=r"(word)
                     : "r"(piece + lane_id() % 4 / 2 * 4 + i / 2 % 2 * 8));
        a[i] = decoders[i % 2].from_bytes(word);
      }
    }
  }

  /// For codes. One panel is decoded while the wgmmas of the one before it run.
  INGOT_DEVICE void mainloop(Sums& sums) const
    requires(Config::bits < 16)
  {
    using Access = typename Config::Access;
    constexpr int span = Config::span;
    constexpr bool scales_spans = !Config::scales_codes && !Config::one_group;
    // The scales of a thread's two columns, and then any zero points.
    using Group = Vector<typename Access::Scale, Access::has_zeros ? 4 : 2>;
    const auto group_at = [](const void* slab) {
      return static_cast<const Group*>(slab)[thread_id() % warpgroup_threads / 4];
    };
    const int first_slab = warpgroup_id() * slabs;
    Group groups[slabs];
    INGOT_UNROLL
    for (int slab = 0; Config::one_group && slab < slabs; ++slab)
      groups[slab] =
          group_at(problem_.scales +
                   32 * sizeof(Group) * (matrix_ * problem_.slabs + column_ / 64 + first_slab + slab));

    ColumnDecoder<Access, Config::scales_codes> decoders[slabs][2];
    Sums span_sums;
    if constexpr (scales_spans) for_each_sum([&](int slab, int i) { sums[slab][i] = 0; });
    u32 fragments[2][16];
    PipelineState<stages> pipeline;
    int previous = 0;
    INGOT_NO_UNROLL
    for (int i = 0; i < k_tile_count_; ++i, pipeline.advance()) {
      const u64 b = wgmma_descriptor<128>(stage_at(pipeline.stage) + weight_bytes);
      const char* const scales = shared_memory() + scales_at(pipeline.stage) + first_slab * slab_scale_bytes;
      full()[pipeline.stage].wait(pipeline.parity);
      INGOT_UNROLL
      for (int turn = 0; turn < panels * slabs; ++turn) {
        const int panel = turn / slabs;
        const int slab = turn % slabs;
        u32(&a)[16] = fragments[turn % 2];
        decode_panel(a, decoders[slab], pipeline.stage, slab, panel, [&](int k) {
          if (k % span != 0) return;
          if constexpr (!Config::one_group)
            groups[slab] = group_at(scales + slab * slab_scale_bytes + k / span * Config::group_bytes);
          INGOT_UNROLL
          for (int e = 0; e < 2; ++e)
            decoders[slab][e].start_group(
                to_float(groups[slab][e]),
                Access::has_zeros ? to_float(groups[slab][Access::has_zeros * 2 + e]) : Access::zero);
        });
        pin(a);
        wgmma_fence();
        INGOT_UNROLL
        for (int step = 0; step < 4; ++step) {
          Wgmma::run(scales_spans ? span_sums[slab] : sums[slab], a + 4 * step,
                     b + (panel * panel_bytes + 32 * step) / 16,
                     step > 0 || (scales_spans ? 64 * panel % span != 0 : panel > 0 || i > 0));
        }
        wgmma_commit();
        wgmma_wait<1>();
        if (turn == 0 && i > 0) release(previous);
        if (scales_spans && slab == slabs - 1 && 64 * (panel + 1) % span == 0) {
          await_sums(span_sums);
          for_each_sum([&](int s, int j) {
            sums[s][j] = fmaf(span_sums[s][j], to_float(groups[s][j / 2 % 2]), sums[s][j]);
          });
        }
      }
      previous = pipeline.stage;
    }
    if constexpr (!scales_spans) await_sums(sums);
    float poisons[2 * slabs];
    INGOT_UNROLL
    for (int line = 0; line < 2 * slabs; ++line) poisons[line] = decoders[line / 2][line % 2].poison();
    for_each_sum([&](int slab, int j) {
      sums[slab][j] = fmaf(sums[slab][j], Config::one_group ? to_float(groups[slab][j / 2 % 2]) : 1,
                           poisons[2 * slab + j / 2 % 2]);
    });
  }

  template <class Visit>
  static INGOT_DEVICE void for_each_sum(Visit visit) {
    INGOT_UNROLL
    for (int i = 0; i < slabs * tile_m / 2; ++i) visit(i / (tile_m / 2), i % (tile_m / 2));
  }

  /// One call of the epilogue, with what it has loaded.
  struct Item {
    int place;
    int column;
    bool is_real;
    typename Epilogue::Row row;
    typename Epilogue::Columns columns;
    typename Epilogue::Inputs inputs;
  };

  /// The blocks of a cluster take turns at the tile's rows.
  INGOT_DEVICE void fetch(Item& item, u32 number) const {
    constexpr int per_row = tile_n / Epilogue::width;
    item.place = number / per_row * cluster_size() + cluster_rank();
    item.column = number % per_row * Epilogue::width;
    item.is_real = item.place < rows_ && item.column < smaller(problem_.n - column_, width);
    if (!item.is_real) return;
    item.row = Epilogue::row(args_, 0, Config::grouped ? routes()[item.place] : row_ + item.place);
    item.columns = Epilogue::columns(args_, column_ + item.column);
    item.inputs = Epilogue::inputs(args_, item.row, column_ + item.column);
  }

  INGOT_DEVICE void store(const Item& item) const {
    constexpr int run = Epilogue::width;
    constexpr int most_splits = 8;
    if (!item.is_real) return;
    const u32 address = stage_at(0) + 4 * (item.place * pitch + item.column / 4 * 4);
    float parts[most_splits][4];
    load_from_block(parts[0], in_block(address, 0));
    if (cluster_size() > 1) {
      INGOT_UNROLL
      for (int rank = 1; rank < most_splits; ++rank) {
        if (rank < cluster_size()) load_from_block(parts[rank], in_block(address, rank));
      }
      INGOT_UNROLL
      for (int i = 4; i < 4 * most_splits; ++i) {
        if (i / 4 < cluster_size()) parts[0][i % 4] += parts[i / 4][i % 4];
      }
    }
    float totals[run];
    INGOT_UNROLL
    for (int i = 0; i < 4; ++i)
      totals[i % run] = i < run || i / run == item.column % 4 / run ? parts[0][i] : totals[i % run];
    Epilogue::store(args_, item.row, column_ + item.column, item.columns, item.inputs, totals);
  }

  static INGOT_DEVICE void sync_consumers() {
    asm volatile("bar.sync 1, %0;" ::"n"(consumer_threads) : "memory");
  }

  INGOT_DEVICE void consume() const {
    // So many items are read ahead. Registers hold them through the mainloop only beside few sums.
    constexpr int ahead = tile_m <= 8 ? 1 : tile_m <= 32 ? 2 : 4;
    constexpr bool reads_early = tile_m * slabs <= 32;
    Item items[ahead];
    const auto fetch_first = [&] {
      INGOT_UNROLL
      for (int i = 0; i < ahead; ++i) fetch(items[i], thread_id() + i * consumer_threads);
    };
    pdl_wait();
    if constexpr (reads_early) fetch_first();
    Sums sums;
    mainloop(sums);

    // The sums take the pipeline's place.
    sync_consumers();
    float* const shared = reinterpret_cast<float*>(shared_memory());
    for_each_sum([&](int slab, int i) {
      const int row = i / 4 * 8 + lane_id() % 4 * 2 + i % 2;
      shared[row * pitch + own_column(slab) + i / 2 % 2 * 8] = sums[slab][i];
    });
    if constexpr (!reads_early) fetch_first();
    const bool is_split = cluster_size() > 1;
    is_split ? share_with_cluster() : sync_consumers();
    INGOT_NO_UNROLL
    for (int next = thread_id() + ahead * consumer_threads; items[0].place < rows_;
         next += ahead * consumer_threads) {
      INGOT_UNROLL
      for (int i = 0; i < ahead; ++i) {
        store(items[i]);
        fetch(items[i], next + i * consumer_threads);
      }
    }
    sync_wave();
    // A block's shared memory must outlive the others' reads.
    if (is_split) asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
  }

  const Arguments& args_;
  const GemvProblem problem_;
  int row_;
  int rows_;
  int column_;
  int matrix_ = 0;
  int first_k_tile_;
  int k_tile_count_;
};
