// GEMM and implicit-GEMM convolution with constant weights, on Hopper: a persistent, warp-specialised kernel.
//
// One producer warp fills a software pipeline by TMA, in im2col mode for a convolution. Each stage holds a K
// tile of `row_bytes`, swizzled, for both operands. Consumer warpgroups run wgmma on the stages, and then the
// epilogue from their accumulators. Blocks are persistent, so the producer loads the next tile during that
// epilogue. The first weights load before the PDL wait.
//
// Config gives:
//   tile_m, tile_n, row_bytes, element_bytes, stages;
//   warpgroups       the consumers that cooperate on one tile: a group;
//   pingpong_groups  with more than one, groups take alternate tiles, so that one's epilogue runs under
//                    another's mainloop;
//   im2col           whether A's rows are a convolution's windows, or a matmul's with gaps between them;
//   multicast        whether two blocks of a cluster each load half of B, for both;
//   alternates       whether they take turns to load all of it instead;
//   sliced           whether each slice of K is a piece of its own, whose results lie M rows after the
//   last's; split_k          whether a cluster divides one tile's K, and reduces in distributed shared
//   memory. It
//                    then takes that tile alone;
//   stream_k         whether blocks share the tiles of the last wave: see kernels/hopper_stream_k.cuh;
//   tf32x3           whether float32 operands are split: see kernels/hopper_tf32x3.cuh;
//   weights_in_place whether B's map has five axes, which permute the columns of each group for the epilogue;
//   block_scales     present if fp8 operands have them: see kernels/hopper_block_scales.cuh;
//   producer_registers, consumer_registers.
#pragma once

#include "kernels/hopper_epilogue.cuh"
#include "kernels/hopper_split_k.cuh"
#include "kernels/hopper_stream_k.cuh"
#include "kernels/hopper_tf32x3.cuh"
#include "kernels/hopper_windows.cuh"

struct GemmProblem {
  int m;
  int n;
  /// Iterations of the mainloop: taps times `chunks`.
  int k_tiles;
  /// The split-K factor, or the number of slices.
  int splits;
  /// Tiles along M, or with multicast pairs of them. `band` of those are finished before the next along N
  /// start.
  int m_tiles;
  int n_tiles;
  int band;
  /// Whether L2 is to drop the weights before anything else.
  bool streams_weights;
  bool backwards;
  StreamK stream;
  LaterWeights later;
};

template <class Config, class Wgmma, class Epilogue>
class HopperGemm {
 public:
  INGOT_DEVICE HopperGemm(const Arguments& args, const GemmProblem& problem)
      : args_(args),
        problem_(problem),
        pieces_(tile_count(), problem.k_tiles, problem.splits, problem.stream) {}

  INGOT_DEVICE void run(const Descriptor& inputs, const Descriptor& weights, const auto& windows) {
    pdl_launch_dependents();
    const int warpgroup = warpgroup_id();
    if (thread_id() == consumers * warpgroup_threads) {
      prefetch_descriptor(weights);
      prefetch_descriptor(inputs);
    }
    if (thread_id() == 0) full().template initialize_run<stages>(1);
    if (thread_id() == wave_size)
      empty().template initialize_run<stages>(4 * Config::warpgroups * (Config::multicast ? 2 : 1));
    if (thread_id() == 2 * wave_size)
      pingpong().template initialize_run<4>(Config::split_k ? 1 : 4 * Config::warpgroups);
    if (Config::tf32x3 && thread_id() < stages) notice(thread_id()).initialize();
    publish_mbarriers<Config::multicast || Config::split_k>();

    if (warpgroup == consumers) {
      setmaxnreg_dec<Config::producer_registers>();
      const int warp = shuffle(wave_id(), 0) % 4;
      if (warp == 0 && is_elected()) produce(inputs, weights, windows);
      if (warp == 0) {
        sync_wave();
        problem_.later.prefetch(block_id(), block_count());
      }
      if constexpr (Config::tf32x3) {
        if (warp > 0) split_weights(warp - 1);
      }
    } else {
      setmaxnreg_inc<Config::consumer_registers>();
      consume(warpgroup / Config::warpgroups, warpgroup % Config::warpgroups);
    }
  }

 private:
  using Accumulator = typename Epilogue::Result;

  static constexpr int stages = Config::stages;
  static constexpr int consumers = Config::pingpong_groups * Config::warpgroups;
  static constexpr int tile_k = Config::row_bytes / Config::element_bytes;
  static constexpr int input_bytes = Config::tile_m * Config::row_bytes;
  static constexpr int weight_bytes = Config::tile_n * Config::row_bytes;
  static constexpr int stage_bytes = input_bytes + (Config::tf32x3 ? 2 : 1) * weight_bytes;
  /// A wgmma has M = 64, so each warpgroup's part of a tile is this many slabs of 64 rows.
  static constexpr int slabs = Config::tile_m / Config::warpgroups / 64;
  static constexpr int accumulator_count = Config::tile_n / 2;
  using Accumulators = Accumulator[slabs][accumulator_count];
  using SplitWeights = TileOfB<Config::tile_n, Config::row_bytes>;
  using WarpgroupEpilogue = TileEpilogue<Epilogue, slabs, Config::tile_n>;

  struct Corner {
    int row;
    int column;
  };

  struct Place {
    int first_column;
    int first_row;
    int row_count;

    INGOT_DEVICE int number(int r) const { return first_row + r / 2 * 64 + r % 2 * 8; }
    INGOT_DEVICE bool has(int r) const { return number(r) < row_count; }
    INGOT_DEVICE int row(int r) const { return smaller(number(r), row_count - 1); }
  };

  static INGOT_DEVICE u32 stage_at(int stage) {
    return shared_address(shared_memory()) + stage * stage_bytes;
  }
  static INGOT_DEVICE Mbarrier full() { return {stage_at(stages)}; }
  static INGOT_DEVICE Mbarrier empty() { return full()[stages]; }
  /// One for each ping-pong group, which may then start its mainloop.
  static INGOT_DEVICE Mbarrier pingpong() { return full()[2 * stages]; }
  /// Split-K has no ping-pong, and uses the same four for each warp's incoming accumulators.
  static INGOT_DEVICE Mbarrier partials_full() { return pingpong(); }
  static constexpr int notices_offset = stages * stage_bytes + 16 * stages + 32;
  static INGOT_DEVICE SplitNotice notice(int stage) { return {notices_offset + 16 * stage}; }
  static constexpr int column_cache_offset = notices_offset + (Config::tf32x3 ? 16 * stages : 0);
  static constexpr int partials_offset =
      column_cache_offset + 4 * consumers * WarpgroupEpilogue::shared_bytes_per_warp;

  INGOT_DEVICE int tile_count() const { return problem_.m_tiles * problem_.n_tiles; }

  INGOT_DEVICE Corner corner_of(u32 tile) const {
    const u32 band_tiles = problem_.band * problem_.n_tiles;
    const u32 top = tile / band_tiles * problem_.band;
    const u32 height = smaller<u32>(problem_.band, problem_.m_tiles - top);
    const u32 within = tile % band_tiles;
    const int place = top + within % height;
    const int m_tile = problem_.backwards ? problem_.m_tiles - 1 - place : place;
    return {(Config::multicast ? 2 * m_tile + pieces_.rank : m_tile) * Config::tile_m,
            static_cast<int>(within / height) * Config::tile_n};
  }

  static INGOT_DEVICE int group_of(u32 column) { return column / (4 * Epilogue::run); }

  INGOT_DEVICE void load_weights(const Descriptor& weights, int stage, int k_tile, int column) const {
    full()[stage].arrive_expecting(input_bytes + weight_bytes);
    if (Config::alternates && k_tile % 2 != pieces_.rank) return;
    const int share = Config::multicast && !Config::alternates ? pieces_.rank * (Config::tile_n / 2) : 0;
    const u32 to = stage_at(stage) + input_bytes + share * Config::row_bytes;
    const int k = k_tile * tile_k;
    if constexpr (Config::weights_in_place) {
      tma_load_5d<Config::multicast>(to, full()[stage], weights, k, group_of(column + share),
                                     problem_.streams_weights ? Eviction::first : Eviction::normal);
    } else if constexpr (Config::multicast) {
      tma_load_multicast(to, full()[stage], weights, k, column + share);
    } else {
      tma_load(to, full()[stage], weights, k, column);
    }
  }

  INGOT_DEVICE void prefetch_weights(const Descriptor& weights, int k_tile, int column) const {
    if constexpr (Config::weights_in_place) {
      tma_prefetch_5d(weights, k_tile * tile_k, group_of(column));
    } else {
      tma_prefetch(weights, k_tile * tile_k, column);
    }
  }

  INGOT_DEVICE void produce(const Descriptor& inputs, const Descriptor& weights, const auto& windows) const {
    Piece piece = pieces_[0];
    Corner corner = corner_of(piece.tile);
    int preloaded = smaller(stages, piece.k_tiles);
    for (int i = 0; i < preloaded; ++i) load_weights(weights, i, piece.first_k_tile + i, corner.column);
    if (!Config::multicast && corner.row == 0 && tile_count() <= pieces_.workers) {
      // The first inputs would wait behind many more.
      constexpr int most_prefetched = 12;
      for (int i = preloaded; i < smaller(piece.k_tiles, preloaded + most_prefetched); ++i)
        prefetch_weights(weights, piece.first_k_tile + i, corner.column);
    }
    pdl_wait();

    PipelineState<stages> pipeline;
    for (int number = 1;; ++number) {
      // The second block of a multicast pair may have no rows. It still runs, so that its partner gets the
      // weights: on zeros, which draw little power, or on a convolution's first windows.
      const int row = !Config::im2col || corner.row < problem_.m ? corner.row : 0;
      WindowLoader loader(windows, row, piece.first_k_tile);

      INGOT_NO_UNROLL
      for (int i = 0; i < piece.k_tiles; ++i, pipeline.advance()) {
        if (i >= preloaded) {
          empty()[pipeline.stage].wait(pipeline.parity ^ 1);
          load_weights(weights, pipeline.stage, piece.first_k_tile + i, corner.column);
        }
        if constexpr (Config::im2col) {
          loader.load(stage_at(pipeline.stage), full()[pipeline.stage], inputs, tile_k);
        } else {
          tma_load(stage_at(pipeline.stage), full()[pipeline.stage], inputs,
                   (piece.first_k_tile + i) * tile_k, row);
        }
      }
      preloaded = 0;
      piece = pieces_[number];
      if (!pieces_.exists(piece)) break;
      corner = corner_of(piece.tile);
    }

    if constexpr (Config::multicast) {
      // The block must outlive its partner's last arrivals on its mbarriers.
      for (int i = 0; i < stages; ++i, pipeline.advance()) empty()[pipeline.stage].wait(pipeline.parity ^ 1);
    }
  }

  INGOT_DEVICE void split_weights(int warp) const {
    PipelineState<stages> pipeline;
    for (int number = 0; pieces_.exists(pieces_[number]); ++number) {
      INGOT_NO_UNROLL
      for (int i = pieces_[number].k_tiles; i > 0; --i, pipeline.advance()) {
        full()[pipeline.stage].wait(pipeline.parity);
        notice(pipeline.stage)
            .post(warp, SplitWeights(pipeline.stage * stage_bytes + input_bytes).split(warp));
      }
    }
  }

  INGOT_DEVICE void release(int stage) const {
    if constexpr (Config::multicast) {
      if (lane_id() < 2) empty()[stage].arrive_in_block(lane_id());
    } else if (lane_id() == 0) {
      empty()[stage].arrive();
    }
  }

  INGOT_DEVICE void mainloop(Accumulators& acc, PipelineState<stages>& pipeline, int k_tiles, int /*group*/,
                             int warpgroup) const
    requires(Config::tf32x3)
  {
    static_assert(Config::pingpong_groups == 1);
    INGOT_UNROLL
    for (int i = 0; i < slabs * accumulator_count; ++i) acc[i / accumulator_count][i % accumulator_count] = 0;
    INGOT_NO_UNROLL
    for (int i = 0; i < k_tiles; ++i, pipeline.advance()) {
      const int stage = pipeline.stage * stage_bytes;
      full()[pipeline.stage].wait(pipeline.parity);
      bool has_huge = false;
      INGOT_UNROLL
      for (int slab = 0; slab < slabs; ++slab) {
        const TileOfA<Config::row_bytes> inputs{stage + (warpgroup * slabs + slab) * 64 * Config::row_bytes};
        auto a = inputs.split();
        if (slab == 0) has_huge = notice(pipeline.stage).wait(pipeline.parity);
        SplitWeights(stage + input_bytes).template add_product<Wgmma>(acc[slab], a, has_huge, inputs);
      }
      sync_wave();
      release(pipeline.stage);
    }
  }

  INGOT_DEVICE void mainloop(Accumulators& acc, PipelineState<stages>& pipeline, int k_tiles, int group,
                             int warpgroup) const
    requires(!Config::tf32x3)
  {
    int previous = 0;
    INGOT_NO_UNROLL
    for (int i = 0; i < k_tiles; ++i, pipeline.advance()) {
      const u64 a = wgmma_descriptor<Config::row_bytes>(stage_at(pipeline.stage) +
                                                        warpgroup * (input_bytes / Config::warpgroups));
      const u64 b = wgmma_descriptor<Config::row_bytes>(stage_at(pipeline.stage) + input_bytes);
      full()[pipeline.stage].wait(pipeline.parity);
      wgmma_fence();
      INGOT_UNROLL
      for (int byte = 0; byte < Config::row_bytes; byte += 32) {
        INGOT_UNROLL
        for (int slab = 0; slab < slabs; ++slab) {
          Wgmma::run(acc[slab], a + (slab * 64 * Config::row_bytes + byte) / 16, b + byte / 16,
                     byte > 0 || i > 0);
        }
      }
      wgmma_commit();
      wgmma_wait<1>();
      if (i > 0) release(previous);
      previous = pipeline.stage;
    }
    if (Config::pingpong_groups > 1 && lane_id() == 0)
      pingpong()[group + 1 == Config::pingpong_groups ? 0 : group + 1].arrive();
    wgmma_wait<0>();
    release(previous);
    INGOT_UNROLL
    for (int slab = 0; slab < slabs; ++slab) pin(acc[slab]);
  }

  INGOT_DEVICE void scaled_mainloop(Accumulators& acc, PipelineState<stages>& pipeline, const Place& place,
                                    int warpgroup) const {
    const auto start = [&](Accumulator(&sums)[accumulator_count], int slab) {
      const u64 a = wgmma_descriptor<Config::row_bytes>(stage_at(pipeline.stage) +
                                                        (warpgroup * slabs + slab) * 64 * Config::row_bytes);
      const u64 b = wgmma_descriptor<Config::row_bytes>(stage_at(pipeline.stage) + input_bytes);
      if (slab == 0) full()[pipeline.stage].wait(pipeline.parity);
      wgmma_fence();
      INGOT_UNROLL
      for (int byte = 0; byte < Config::row_bytes; byte += 32)
        Wgmma::run(sums, a + byte / 16, b + byte / 16, byte > 0);
      wgmma_commit();
    };
    Config::block_scales(args_).multiply(acc, place, problem_.k_tiles, start, [&] {
      release(pipeline.stage);
      pipeline.advance();
    });
  }

  INGOT_DEVICE Place place_of(const Piece& piece, int warpgroup) const {
    const Corner corner = corner_of(piece.tile);
    const int before = piece.slice * problem_.m;
    return {corner.column + WarpgroupEpilogue::own_column(),
            before + corner.row + warpgroup * 64 * slabs + wave_id() % 4 * 16 + lane_id() / 4,
            before + problem_.m};
  }

  /// Whether the warp now holds totals, and not only its piece's share of them.
  INGOT_DEVICE bool reduce_stream_k(Accumulators& acc, const Piece& piece) const {
    constexpr int warps = 4 * Config::warpgroups;
    return piece.k_tiles == problem_.k_tiles ||
           problem_.stream.template reduce<(Config::multicast ? 2 : 1) * warps>(
               acc, piece, problem_.k_tiles, pieces_.worker, pieces_.rank * warps + wave_id() % warps);
  }

  INGOT_DEVICE void consume(int group, int warpgroup) const {
    Piece piece = pieces_[group];
    if (!pieces_.exists(piece)) return;
    PipelineState<stages> pipeline;
    int pingpong_parity = group == 0 ? 1 : 0;
    WarpgroupEpilogue epilogue(args_, problem_.n, column_cache_offset);
    Place place = place_of(piece, warpgroup);
    epilogue.begin(place);
    for (int number = group; pieces_.exists(piece); number += Config::pingpong_groups) {
      epilogue.prepare(place.first_column);
      if constexpr (Config::pingpong_groups > 1) {
        int others = 0;
        INGOT_UNROLL
        for (int back = 1; back < Config::pingpong_groups; ++back)
          others += back <= number ? pieces_[number - back].k_tiles : 0;
        pipeline.advance(others);
        pingpong()[group].wait(pingpong_parity);
        pingpong_parity ^= 1;
      }
      Accumulators acc;
      if constexpr (has_heads<Epilogue>) {
        // The assembler otherwise takes the first wgmma to read them, and lends their registers to nothing
        // else.
        INGOT_UNROLL
        for (int i = 0; i < slabs * accumulator_count; ++i)
          acc[i / accumulator_count][i % accumulator_count] = 0;
      }
      if constexpr (requires { Config::block_scales(args_); }) {
        scaled_mainloop(acc, pipeline, place, warpgroup);
      } else {
        mainloop(acc, pipeline, piece.k_tiles, group, warpgroup);
      }
      if constexpr (Config::split_k) {
        if (reduce_split_k(acc[0], problem_.splits, pieces_.rank, partials_offset, partials_full()))
          epilogue.store(acc, place, false, place);
        return;
      }
      bool has_totals = true;
      if constexpr (Config::stream_k) has_totals = reduce_stream_k(acc, piece);
      piece = pieces_[number + Config::pingpong_groups];
      // A place takes several divisions, which the last tile's results need not wait for.
      const Place next = pieces_.exists(piece) ? place_of(piece, warpgroup) : place;
      if (has_totals) {
        epilogue.store(acc, place, pieces_.exists(piece), next);
      } else {
        epilogue.begin(next);
      }
      place = next;
    }
  }

  const Arguments& args_;
  const GemmProblem problem_;
  const PieceList<Config> pieces_;
};
