// Convolutions of stride 1 whose weights fit in shared memory, on Hopper: a persistent, warp-specialised,
// weight-stationary implicit GEMM.
//
// TMA takes over two clocks for each pixel, however few its channels, so im2col, which fetches every tap's
// pixels anew, starves a narrow layer. Here a block keeps the weights of its N tile, and each consumer
// warpgroup takes patches of 8 by 8 outputs, whose inputs the producer fetches once, halo included. A tap is
// then just another starting pixel in shared memory: the swizzle follows from addresses, so a wgmma operand
// may start on any pixel, with any pitch.
//
// Config gives: tile_n, row_bytes, element_bytes; chunks (of `row_bytes`, in a pixel); taps_across,
// taps_down, dilation_across, dilation_down; warpgroups; stages (for each of those) and stage_bytes;
// producer_registers, consumer_registers.
#pragma once

#include "kernels/hopper_epilogue.cuh"
#include "kernels/hopper_patch_grid.cuh"

struct PatchProblem {
  PatchGrid grid;
  int n;
  int n_tiles;
};

template <class Config, class Wgmma, class Epilogue>
class HopperPatches {
 public:
  INGOT_DEVICE HopperPatches(const Arguments& args, const PatchProblem& problem)
      : args_(args),
        problem_(problem),
        column_(block_id() % problem.n_tiles * Config::tile_n),
        first_patch_(block_id() / problem.n_tiles),
        patch_stride_(block_count() / problem.n_tiles) {}

  INGOT_DEVICE void run(const Descriptor& inputs, const Descriptor& weights) const {
    pdl_launch_dependents();
    const int warpgroup = warpgroup_id();
    if (thread_id() == consumers * warpgroup_threads) {
      prefetch_descriptor(weights);
      prefetch_descriptor(inputs);
    }
    if (thread_id() < buffers + Config::chunks) full()[thread_id()].initialize(1);
    if (thread_id() < buffers) empty()[thread_id()].initialize(4);
    publish_mbarriers<false>();

    if (warpgroup == consumers) {
      setmaxnreg_dec<Config::producer_registers>();
      if (shuffle(wave_id(), 0) % 4 == 0 && is_elected()) produce(inputs, weights);
    } else {
      setmaxnreg_inc<Config::consumer_registers>();
      consume(warpgroup);
    }
  }

 private:
  using WarpgroupEpilogue = TileEpilogue<Epilogue, 1, Config::tile_n>;

  static constexpr int consumers = Config::warpgroups;
  static constexpr int buffers = consumers * Config::stages;
  static constexpr int tile_k = Config::row_bytes / Config::element_bytes;
  static constexpr int taps = Config::taps_across * Config::taps_down;
  static constexpr int pitch = (8 + (Config::taps_across - 1) * Config::dilation_across) * Config::row_bytes;
  static constexpr int patch_bytes = (8 + (Config::taps_down - 1) * Config::dilation_down) * pitch;
  static constexpr int tap_bytes = Config::tile_n * Config::row_bytes;
  static constexpr int column_cache_offset =
      Config::chunks * taps * tap_bytes + buffers * Config::stage_bytes;

  static INGOT_DEVICE u32 weights_at(int chunk) {
    return shared_address(shared_memory()) + chunk * taps * tap_bytes;
  }
  static INGOT_DEVICE u32 buffer_at(int buffer) {
    return weights_at(Config::chunks) + buffer * Config::stage_bytes;
  }
  /// One for each buffer, and then one for each chunk of the weights.
  static INGOT_DEVICE Mbarrier full() {
    return {buffer_at(buffers) + 4 * consumers * WarpgroupEpilogue::shared_bytes_per_warp};
  }
  static INGOT_DEVICE Mbarrier empty() { return full()[buffers + Config::chunks]; }

  INGOT_DEVICE PatchGrid::Place place_of(int patch) const {
    return problem_.grid.place_of(patch, column_ + WarpgroupEpilogue::own_column());
  }

  INGOT_DEVICE void produce(const Descriptor& inputs, const Descriptor& weights) const {
    INGOT_NO_UNROLL
    for (int chunk = 0; chunk < Config::chunks; ++chunk) {
      const Mbarrier done = full()[buffers + chunk];
      done.arrive_expecting(taps * tap_bytes);
      INGOT_NO_UNROLL
      for (int tap = 0; tap < taps; ++tap)
        tma_load(weights_at(chunk) + tap * tap_bytes, done, weights, (tap * Config::chunks + chunk) * tile_k,
                 column_);
    }
    pdl_wait();

    PipelineState<Config::stages> pipeline;
    for (int first = first_patch_; first < problem_.grid.count; first += consumers * patch_stride_) {
      INGOT_NO_UNROLL
      for (int chunk = 0; chunk < Config::chunks; ++chunk, pipeline.advance()) {
        INGOT_UNROLL
        for (int warpgroup = 0; warpgroup < consumers; ++warpgroup) {
          const int patch = first + warpgroup * patch_stride_;
          if (patch >= problem_.grid.count) break;
          const PatchGrid::Corner corner = problem_.grid.corner_of(patch);
          const int buffer = pipeline.stage * consumers + warpgroup;
          empty()[buffer].wait(pipeline.parity ^ 1);
          full()[buffer].arrive_expecting(patch_bytes);
          tma_load(buffer_at(buffer), full()[buffer], inputs, chunk * tile_k,
                   corner.x - problem_.grid.pads[0], corner.y - problem_.grid.pads[1], corner.image);
        }
      }
    }
  }

  static INGOT_DEVICE void mainloop(typename WarpgroupEpilogue::Accumulators& acc,
                                    PipelineState<Config::stages>& pipeline, int warpgroup) {
    INGOT_NO_UNROLL
    for (int chunk = 0; chunk < Config::chunks; ++chunk, pipeline.advance()) {
      const int buffer = pipeline.stage * consumers + warpgroup;
      const u64 a = wgmma_descriptor<Config::row_bytes, pitch>(buffer_at(buffer));
      const u64 b = wgmma_descriptor<Config::row_bytes>(weights_at(chunk));
      full()[buffers + chunk].wait(0);
      full()[buffer].wait(pipeline.parity);
      wgmma_fence();
      INGOT_UNROLL
      for (int tap = 0; tap < taps; ++tap) {
        const int start = tap / Config::taps_across * Config::dilation_down * pitch +
                          tap % Config::taps_across * Config::dilation_across * Config::row_bytes;
        INGOT_UNROLL
        for (int byte = 0; byte < Config::row_bytes; byte += 32) {
          Wgmma::run(acc[0], a + (start + byte) / 16, b + (tap * tap_bytes + byte) / 16,
                     byte > 0 || tap > 0 || chunk > 0);
        }
      }
      wgmma_commit();
      wgmma_wait<0>();
      if (lane_id() == 0) empty()[buffer].arrive();
    }
    pin(acc[0]);
  }

  INGOT_DEVICE void consume(int warpgroup) const {
    int patch = first_patch_ + warpgroup * patch_stride_;
    if (patch >= problem_.grid.count) return;
    PipelineState<Config::stages> pipeline;
    WarpgroupEpilogue epilogue(args_, problem_.n, column_cache_offset);
    PatchGrid::Place place = place_of(patch);
    epilogue.begin(place);
    while (patch < problem_.grid.count) {
      epilogue.prepare(place.first_column);
      typename WarpgroupEpilogue::Accumulators acc;
      mainloop(acc, pipeline, warpgroup);
      patch += consumers * patch_stride_;
      const PatchGrid::Place next = place_of(patch);
      epilogue.store(acc, place, patch < problem_.grid.count, next);
      place = next;
    }
  }

  const Arguments& args_;
  const PatchProblem problem_;
  const int column_;
  const int first_patch_;
  const int patch_stride_;
};
