// A few rows by large weights, on Hopper, as in decoding. Reading the weights once is the bound, so they take
// the long side of the wgmma: 64 of their columns are operand A, and the rows are operand B, from 8 wide.
// 16-bit weights go straight from shared memory, and codes are decoded in registers. But `in_planes`, fp8
// weights are operand B as they are, and the rows are converted: see hopper_planes.cuh.
//
// One producer warp streams the weights by TMA, and their scales with them. It fills the pipeline before the
// PDL wait, so memory stays busy while the small kernels between two GEMMs run. The blocks of a cluster share
// K, and add their sums in a fixed order through distributed shared memory.
//
// It can do either half of an RMSNorm, as kernels/norms/extras.cuh has them.
//
// A GroupedMatMul has a cluster for each row and tile of columns. It looks through the indices for the rows
// that share its matrix. The first of every `tile_m` of them takes those rows, and the others leave.
//
// Config gives tile_m; the consumer `warpgroups`, each with `slabs` of 64 columns, of which the block uses
// `width`; `stages`, each with `panels` of 64 along K; the weights' `bits`; `pipeline_bytes`; whether it is
// `grouped`; and the `group_bytes` that a slab has for each `span` of K that shares a scale. For codes it
// also gives Access, as for EncodedWeights, and whether it `scales_codes`, `scales_spans` of sums, or has
// `one_group`.
#pragma once

#include "kernels/generation/hopper_planes.cuh"
#include "kernels/norms/extras.cuh"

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
  LaterWeights later;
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
    const int wave = shuffle(wave_id(), 0);
    const bool is_producer = wave == consumer_threads / wave_size;
    if (is_producer) {
      if (lane_id() == 0) {
        prefetch_descriptor(weights);
        prefetch_descriptor(inputs);
        full().template initialize_run<stages>(1);
      }
      sync_wave();
      if constexpr (Config::grouped) find_rows();
    }
    if (thread_id() == 0) empty().template initialize_run<stages>(4 * Config::warpgroups);
    publish_mbarriers<false>();
    if constexpr (Config::grouped) {
      rows_ = routes()[tile_m];
      matrix_ = routes()[tile_m + 1];
      if (rows_ == 0) return;
    }
    if (is_producer) {
      produce(inputs, weights);
    } else if (has_row_norm<Epilogue> && wave > consumer_threads / wave_size) {
      if constexpr (has_row_norm<Epilogue>) find_row_scales();
    } else {
      consume(inputs);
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
  /// In the same place: what a norm multiplies each row by.
  static INGOT_DEVICE float* row_scales() { return reinterpret_cast<float*>(routes()); }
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

  /// For the rows that this block stores. A warp of its own does it, under the mainloop.
  INGOT_DEVICE void find_row_scales() const {
    using Norm = typename Epilogue::RowNorm;
    constexpr int at_once = Norm::runs <= 128 ? 4 : 2;
    pdl_wait();
    INGOT_NO_UNROLL
    for (int first = cluster_rank(); first < rows_; first += at_once * cluster_size()) {
      const auto place = [&](int i) { return smaller(first + i * cluster_size(), rows_ - 1); };
      RowParts<Norm, wave_size> parts[at_once];
      INGOT_UNROLL
      for (int i = 0; i < at_once; ++i) parts[i].load(args_, row_ + place(i));
      INGOT_UNROLL
      for (int i = 0; i < at_once; ++i) {
        typename Epilogue::Row row;
        parts[i].join(args_, row);
        if (lane_id() == 0) row_scales()[place(i)] = row.scale;
      }
    }
    sync_wave();
    asm volatile("bar.arrive 2, %0;" ::"n"(consumer_threads + wave_size) : "memory");
  }

  /// The stages whose weights are on their way before the PDL wait.
  INGOT_DEVICE int preloaded() const { return Config::grouped ? 0 : smaller(stages, k_tile_count_); }

  /// `line` is the row's place in the tile.
  INGOT_DEVICE void load_inputs(const Descriptor& inputs, int stage, int i, int row, int line) const {
    INGOT_UNROLL
    for (int panel = 0; panel < panels; ++panel) {
      tma_load(stage_at(stage) + weight_bytes + panel * panel_bytes + line * 128, full()[stage], inputs,
               (first_k_tile_ + i) * tile_k + panel * 64, row);
    }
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
    // Weights that are read only once leave L2 first, so that activations and code stay there.
    const Eviction eviction = Config::grouped || problem_.m <= tile_m ? Eviction::first : Eviction::normal;
    const auto load_weights = [&](int stage, int i) {
      if (lane > 0) return;
      full()[stage].arrive_expecting(bytes);
      tma_load(stage_at(stage), full()[stage], weights, (first_k_tile_ + i) * k_step, line, eviction);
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

    for (int i = 0; i < preloaded(); ++i) load_weights(i, i);
    pdl_wait();
    PipelineState<stages> pipeline;
    pipeline.advance(preloaded());
    INGOT_NO_UNROLL
    for (int i = preloaded(); i < k_tile_count_; ++i, pipeline.advance()) {
      empty()[pipeline.stage].wait(pipeline.parity ^ 1);
      load_weights(pipeline.stage, i);
      if constexpr (Config::grouped) sync_wave();
      if (row >= 0) load_inputs(inputs, pipeline.stage, i, row, lane);
    }
    // Memory would idle while the last stages are multiplied, and until the next kernel has room.
    problem_.later.prefetch(block_id(), block_count());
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

  /// For codes. A turn is one panel of one slab. Its codes are loaded a turn ahead, and decoded while the
  /// wgmmas of the turn before it run.
  INGOT_DEVICE void mainloop(Sums& sums) const
    requires(Config::bits < 16 && !Config::in_planes)
  {
    using Access = typename Config::Access;
    using Decoder = SlabDecoder<Access, Config::scales_codes, row_bytes>;
    using Group = typename Decoder::Group;
    constexpr int span = Config::span;
    constexpr int turns = panels * slabs;
    constexpr bool scales_spans = Config::scales_spans;
    // With few rows memory is the bound, so it pays to give a stage back at once.
    constexpr bool drains = scales_spans || tile_m <= 32;
    const int first_slab = warpgroup_id() * slabs;
    const int quad = thread_id() % warpgroup_threads / 4;
    u32 own_codes = stage_at(0) + first_slab * 64 * row_bytes + Decoder::own_offset();
    u32 own_groups = scales_at(0) + first_slab * slab_scale_bytes + quad * sizeof(Group);
    // Or they would be worked out again for each stage.
    asm volatile("" : "+r"(own_codes), "+r"(own_groups));

    Decoder decoders[slabs];
    INGOT_UNROLL
    for (int slab = 0; Config::one_group && slab < slabs; ++slab) {
      const int line = matrix_ * problem_.slabs + column_ / 64 + first_slab + slab;
      decoders[slab].start_group(reinterpret_cast<const Group*>(problem_.scales)[32 * line + quad]);
    }
    Sums span_sums;
    float span_scales[slabs][2];
    const auto add_span = [&] {
      await_sums(span_sums);
      for_each_sum([&](int slab, int j) {
        sums[slab][j] = fmaf(span_sums[slab][j], span_scales[slab][j / 2 % 2], sums[slab][j]);
      });
    };
    if constexpr (scales_spans) for_each_sum([&](int slab, int i) { sums[slab][i] = 0; });

    u32 fragments[2][16];
    PipelineState<stages> pipeline;
    int previous = 0;
    INGOT_NO_UNROLL
    for (int i = 0; i < k_tile_count_; ++i, pipeline.advance()) {
      const u64 b = wgmma_descriptor<128>(stage_at(0) + weight_bytes) + pipeline.stage * (stage_bytes / 16);
      const u32 codes = own_codes + pipeline.stage * stage_bytes;
      const char* const groups = shared_memory() + own_groups + pipeline.stage * scale_bytes;
      const auto starts_group = [](int turn, int half) {
        return !Config::one_group && (turn / slabs * 64 + 32 * half) % span == 0;
      };
      typename Decoder::Codes loaded;
      Group loaded_groups[2];
      const auto load = [&](int turn) {
        loaded = Decoder::load(codes + turn % slabs * 64 * row_bytes, turn / slabs);
        INGOT_UNROLL
        for (int half = 0; half < 2; ++half) {
          const int group = (turn / slabs * 64 + 32 * half) / span;
          if (starts_group(turn, half)) {
            loaded_groups[half] = *reinterpret_cast<const Group*>(groups + turn % slabs * slab_scale_bytes +
                                                                  group * Config::group_bytes);
          }
        }
      };
      full()[pipeline.stage].wait(pipeline.parity);
      load(0);
      INGOT_UNROLL
      for (int turn = 0; turn < turns; ++turn) {
        const int panel = turn / slabs;
        const int slab = turn % slabs;
        u32(&a)[16] = fragments[turn % 2];
        INGOT_UNROLL
        for (int half = 0; half < 2; ++half) {
          if (starts_group(turn, half)) decoders[slab].start_group(loaded_groups[half]);
          decoders[slab].decode(a, loaded, half);
        }
        pin(a);
        if (turn + 1 < turns) load(turn + 1);
        const bool starts_span = scales_spans && starts_group(turn, 0);
        if (starts_span && slab == 0 && turn > 0) add_span();
        INGOT_UNROLL
        for (int e = 0; starts_span && e < 2; ++e) span_scales[slab][e] = decoders[slab].scale(e);
        wgmma_fence();
        INGOT_UNROLL
        for (int step = 0; step < 4; ++step) {
          Wgmma::run(scales_spans ? span_sums[slab] : sums[slab], a + 4 * step,
                     b + (panel * panel_bytes + 32 * step) / 16,
                     step > 0 || (scales_spans ? !starts_span : panel > 0 || i > 0));
        }
        wgmma_commit();
        wgmma_wait<1>();
        if (!drains && turn == 0 && i > 0) release(previous);
      }
      if constexpr (drains) {
        wgmma_wait<0>();
        release(pipeline.stage);
      }
      if constexpr (scales_spans) add_span();
      previous = pipeline.stage;
    }
    if constexpr (!scales_spans) await_sums(sums);
    for_each_sum([&](int slab, int j) {
      if constexpr (Config::one_group) sums[slab][j] *= decoders[slab].scale(j / 2 % 2);
      sums[slab][j] *= Decoder::gain;
    });
  }

  /// Here the rows are operand A, and a thread's sum i is in column i / 2 * 8 + i % 2 after its first. The
  /// tensor cores keep few bits of an fp8 sum, so they add only a stage.
  INGOT_DEVICE void mainloop(Sums& sums) const
    requires(Config::in_planes)
  {
    static_assert(tile_m == 32 && tile_k == 128 && Config::warpgroups == 1);
    u32 own_inputs = stage_at(0) + weight_bytes + RowPlanes::own_offset();
    asm volatile("" : "+r"(own_inputs));
    for_each_sum([&](int slab, int i) { sums[slab][i] = 0; });
    float stage_sums[width / 2];
    PipelineState<stages> pipeline;
    INGOT_NO_UNROLL
    for (int i = 0; i < k_tile_count_; ++i, pipeline.advance()) {
      const u64 b = wgmma_descriptor<128>(stage_at(0)) + pipeline.stage * (stage_bytes / 16);
      full()[pipeline.stage].wait(pipeline.parity);
      u32 a[16];
      const float scale = RowPlanes::load(a, own_inputs + pipeline.stage * stage_bytes, panel_bytes);
      pin(a);
      wgmma_fence();
      INGOT_UNROLL
      for (int step = 0; step < 4; ++step) Wgmma::run(stage_sums, a + 4 * step, b + 2 * step, step > 0);
      wgmma_commit();
      wgmma_wait<0>();
      pin(stage_sums);
      release(pipeline.stage);
      INGOT_UNROLL
      for (int j = 0; j < width / 4; ++j) {
        const float* planes = stage_sums + j / 2 * 4 + j % 2;
        sums[j / 16][j % 16] = fmaf(planes[0] + planes[2], scale, sums[j / 16][j % 16]);
      }
    }
  }

  /// What planes leave for the epilogue: the scales of a thread's columns, which all its items share.
  INGOT_DEVICE void load_column_scales() {
    using Scale = typename Config::Access::Scale;
    static_assert(consumer_threads * Epilogue::width % tile_n == 0);
    INGOT_UNROLL
    for (int i = 0; i < Epilogue::width; ++i) {
      const u32 column = smaller(column_ + thread_id() * Epilogue::width % tile_n + i, problem_.n - 1);
      const u32 place = column / 16 * 16 + column % 8 * 2 + column / 8 % 2;
      column_scales_[i] = to_float(reinterpret_cast<const Scale*>(problem_.scales)[place]) * RowPlanes::gain;
    }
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

  /// The totals of four columns, from a multiple of four.
  static INGOT_DEVICE void add_splits(float (&totals)[4], int place, int column) {
    constexpr int most_splits = 8;
    const u32 address = stage_at(0) + 4 * (place * pitch + column);
    load_from_block(totals, in_block(address, 0));
    if (cluster_size() == 1) return;
    float parts[most_splits][4];
    INGOT_UNROLL
    for (int rank = 1; rank < most_splits; ++rank) {
      if (rank < cluster_size()) load_from_block(parts[rank], in_block(address, rank));
    }
    INGOT_UNROLL
    for (int i = 4; i < 4 * most_splits; ++i) {
      if (i / 4 < cluster_size()) totals[i % 4] += parts[i / 4][i % 4];
    }
  }

  /// Whole warps call it.
  INGOT_DEVICE void store(Item& item) const {
    constexpr int run = Epilogue::width;
    [[maybe_unused]] float values[run] = {};
    if (item.is_real) {
      float totals[run];
      INGOT_UNROLL
      for (int first = 0; first < run; first += 4) {
        float four[4];
        add_splits(four, item.place, item.column / 4 * 4 + first);
        INGOT_UNROLL
        for (int i = 0; i < 4; ++i) {
          if (i < run || i / run == item.column % 4 / run) totals[first + i % run] = four[i];
        }
      }
      INGOT_UNROLL
      for (int i = 0; Config::in_planes && i < run; ++i) totals[i] *= column_scales_[i];
      if constexpr (has_row_norm<Epilogue>) item.row.scale = row_scales()[item.place];
      if constexpr (has_row_moments<Epilogue>) {
        Epilogue::store(args_, item.row, column_ + item.column, item.columns, item.inputs, totals, values);
      } else {
        Epilogue::store(args_, item.row, column_ + item.column, item.columns, item.inputs, totals);
      }
    }
    if constexpr (has_row_moments<Epilogue>) {
      RowSums sums;
      sums.add(values, true);
      sums.leave<typename Epilogue::RowMoments, 1>(args_, row_ + item.place,
                                                   (column_ + item.column) / moment_columns, 1, item.is_real);
    }
  }

  static INGOT_DEVICE void sync_consumers() {
    asm volatile("bar.sync 1, %0;" ::"n"(consumer_threads) : "memory");
  }

  INGOT_DEVICE void consume(const Descriptor& inputs) {
    // So many items are read ahead. Registers hold them through the mainloop only beside few sums.
    constexpr int ahead = tile_m <= 8 || Epilogue::width > 4 ? 1 : tile_m <= 32 ? 2 : 4;
    constexpr bool reads_early = tile_m * slabs <= (Config::scales_spans ? 8 : 32);
    Item items[ahead];
    const auto fetch_first = [&] {
      INGOT_UNROLL
      for (int i = 0; i < ahead; ++i) fetch(items[i], thread_id() + i * consumer_threads);
    };
    if constexpr (Config::in_planes) load_column_scales();
    pdl_wait();
    // In a block that starts late, the producer's first activations would queue behind all its weights.
    if (thread_id() == 0) {
      INGOT_NO_UNROLL
      for (int i = 0; i < preloaded(); ++i) load_inputs(inputs, i, i, row_, 0);
    }
    sync_wave();
    if constexpr (reads_early) fetch_first();
    Sums sums;
    mainloop(sums);

    // The sums take the pipeline's place.
    if constexpr (has_row_norm<Epilogue>) {
      asm volatile("bar.sync 2, %0;" ::"n"(consumer_threads + wave_size) : "memory");
    } else {
      sync_consumers();
    }
    float* const shared = reinterpret_cast<float*>(shared_memory());
    for_each_sum([&](int slab, int i) {
      const int in_quad = lane_id() % 4 * 2 + i % 2;
      const int row = Config::in_planes ? RowPlanes::own_row() : i / 4 * 8 + in_quad;
      const int column =
          Config::in_planes ? 64 * slab + i / 2 * 8 + in_quad : own_column(slab) + i / 2 % 2 * 8;
      shared[row * pitch + column] = sums[slab][i];
    });
    if constexpr (!reads_early) fetch_first();
    const bool is_split = cluster_size() > 1;
    is_split ? share_with_cluster() : sync_consumers();
    INGOT_NO_UNROLL
    for (int next = thread_id() + ahead * consumer_threads; shuffle(items[0].place, 0) < rows_;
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
  float column_scales_[Epilogue::width];
};
