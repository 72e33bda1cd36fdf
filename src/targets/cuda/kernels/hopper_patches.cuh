// Convolutions of stride 1 whose weights fit in shared memory, on Hopper: a persistent, warp-specialised,
// weight-stationary implicit GEMM.
//
// TMA takes over two clocks for each pixel, however few its channels, so im2col, which fetches every tap's
// pixels anew, starves a narrow layer. Here a block keeps the weights of its N tile, and each consumer
// warpgroup takes patches of 64 outputs, whose inputs its producer warp fetches once, halo included. A tap is
// then just another starting pixel in shared memory: the swizzle follows from addresses, so a wgmma operand
// may start on any pixel, with any pitch.
//
// A wgmma of a small N waits for shared memory, which it reads 64 rows of A from whatever its N. So the taps
// along the outermost axis may be stacked along N. A warpgroup then walks through consecutive layers of that
// axis, and each layer of inputs adds to `taps_deep` layers of outputs at once, in slots of accumulators. The
// first slot is then complete, and the others move up.
//
// A few patches leave most SMs idle. A cluster of `splits` blocks then takes each, with a part of the
// channels for each block, and one warpgroup.
//
// With several groups, an N tile has the columns of only one, and its block reads only that group's channels.
//
// Config gives: splits; tile_n, row_bytes, element_bytes; a block's pixel_bytes (in whole 32s); patch_width,
// has_layers; taps_across, taps_down, taps_deep, dilation_across, dilation_down; warpgroups; stages (for each
// of those) and stage_bytes; producer_registers, consumer_registers; the inputs' group_axis, or -1. Wgmma
// runs on any number of slots.
#pragma once

#include "kernels/hopper_epilogue.cuh"
#include "kernels/hopper_patch_grid.cuh"
#include "kernels/hopper_split_k.cuh"

template <class Config>
struct PatchProblem {
  PatchGrid<Config::patch_width, Config::has_layers> grid;
  int input_layers;
  int layer_pad;
  /// The columns of one group, and the N tiles of them all.
  int n;
  int n_tiles;
  LaterWeights later;
};

template <class Config, class Wgmma, class Epilogue>
class HopperPatches {
 public:
  INGOT_DEVICE HopperPatches(const Arguments& args, const PatchProblem<Config>& problem)
      : args_(args), problem_(problem) {
    const int tile = block_id() / splits % problem.n_tiles;
    const int tiles_in_group = (problem.n + Config::tile_n - 1) / Config::tile_n;
    group_ = Config::group_axis < 0 ? 0 : tile / tiles_in_group;
    column_ = (tile - group_ * tiles_in_group) * Config::tile_n;
  }

  INGOT_DEVICE void run(const Descriptor& inputs, const Descriptor& weights) const {
    pdl_launch_dependents();
    const int warpgroup = warpgroup_id();
    if (thread_id() == consumers * warpgroup_threads) {
      prefetch_descriptor(weights);
      prefetch_descriptor(inputs);
    }
    if (thread_id() == 0) full().template initialize_run<buffers + chunks>(1);
    if (thread_id() == wave_size) empty().template initialize_run<buffers>(4);
    if (splits > 1 && thread_id() == 2 * wave_size) partials_full().template initialize_run<4>(1);
    publish_mbarriers<(splits > 1)>();

    if (warpgroup == consumers) {
      setmaxnreg_dec<Config::producer_registers>();
      const int warp = shuffle(wave_id(), 0) % 4;
      if (warp == 3 && is_elected()) load_weights(weights);
      if (warp < consumers && is_elected()) produce(inputs, warp);
      if (warp == 0) {
        sync_wave();
        problem_.later.prefetch(block_id(), block_count());
      }
    } else {
      setmaxnreg_inc<Config::consumer_registers>();
      consume(warpgroup);
    }
  }

 private:
  using WarpgroupEpilogue = TileEpilogue<Epilogue, 1, Config::tile_n>;
  using Accumulator = typename Epilogue::Result;
  using Grid = PatchGrid<Config::patch_width, Config::has_layers>;

  static constexpr int splits = Config::splits;
  static constexpr int consumers = Config::warpgroups;
  static constexpr int buffers = consumers * Config::stages;
  static constexpr int tile_k = Config::row_bytes / Config::element_bytes;
  static constexpr int chunks = (Config::pixel_bytes + Config::row_bytes - 1) / Config::row_bytes;
  /// Those of one layer.
  static constexpr int taps = Config::taps_across * Config::taps_down;
  static constexpr int slots = Config::taps_deep;
  static constexpr int slot_size = Config::tile_n / 2;
  static constexpr int line_bytes =
      (Config::patch_width + (Config::taps_across - 1) * Config::dilation_across) * Config::row_bytes;
  static constexpr int patch_bytes =
      (64 / Config::patch_width + (Config::taps_down - 1) * Config::dilation_down) * line_bytes;
  /// From 8 outputs to the next 8.
  static constexpr int pitch = Config::patch_width == 8 ? line_bytes : 8 * Config::row_bytes;
  static constexpr int slot_bytes = Config::tile_n * Config::row_bytes;
  static constexpr int chunk_bytes = taps * slots * slot_bytes;
  static constexpr int partials_offset = chunks * chunk_bytes + buffers * Config::stage_bytes;
  static constexpr int column_cache_offset =
      partials_offset + (4 + splits - 1) / splits * (splits - 1) * slot_size * wave_size * 4;
  static_assert(splits == 1 || (consumers == 1 && slots == 1));

  static INGOT_DEVICE u32 weights_at(int chunk) {
    return shared_address(shared_memory()) + chunk * chunk_bytes;
  }
  static INGOT_DEVICE u32 buffer_at(int buffer) { return weights_at(chunks) + buffer * Config::stage_bytes; }
  /// One for each buffer, and then one for each chunk of the weights.
  static INGOT_DEVICE Mbarrier full() {
    return {weights_at(0) + column_cache_offset + 4 * consumers * WarpgroupEpilogue::shared_bytes_per_warp};
  }
  static INGOT_DEVICE Mbarrier empty() { return full()[buffers + chunks]; }
  static INGOT_DEVICE Mbarrier partials_full() { return empty()[buffers]; }

  static INGOT_DEVICE int rank() { return static_cast<u32>(block_id()) % splits; }

  /// A warpgroup's patches. With stacked taps they are consecutive.
  struct Share {
    int first;
    int end;
    int step;
  };

  INGOT_DEVICE Share share_of(int warpgroup) const {
    const int blocks = block_count() / splits / problem_.n_tiles;
    const int worker = warpgroup * blocks + block_id() / splits / problem_.n_tiles;
    const int workers = consumers * blocks;
    const int count = problem_.grid.count;
    if constexpr (slots == 1) return {worker, count, workers};
    const int each = count / workers;
    const int longer = count - each * workers;
    const int first = worker * each + smaller(worker, longer);
    return {first, first + each + (worker < longer ? 1 : 0), 1};
  }

  /// Calls `visit(corner, exists, low, high)` for each patch of inputs in turn. It adds to the slots from
  /// `low` up to `high`, unless it lies in the padding and so does not exist.
  template <class Visit>
  INGOT_DEVICE void walk(const Share& share, const Visit& visit) const {
    const Grid& grid = problem_.grid;
    INGOT_NO_UNROLL
    for (int patch = share.first; patch < share.end;) {
      typename Grid::Corner corner = grid.corner_of(patch);
      const int length =
          slots == 1 ? 1 : smaller(share.end - patch, grid.layers.value - grid.layers.remainder(patch));
      if constexpr (Config::has_layers) corner.layer += (grid.backwards ? slots - 1 : 0) - problem_.layer_pad;
      INGOT_NO_UNROLL
      for (int i = 0; i < length + slots - 1; ++i, corner.layer += grid.backwards ? -1 : 1) {
        const bool exists = !Config::has_layers || static_cast<u32>(corner.layer) < problem_.input_layers;
        visit(corner, exists, larger(0, slots - 1 - i), smaller(slots, length + slots - 1 - i));
      }
      patch += length * share.step;
    }
  }

  INGOT_DEVICE void load_weights(const Descriptor& weights) const {
    constexpr int padding = 4 * Epilogue::run;
    const int row = group_ * ((problem_.n + padding - 1) / padding * padding) + column_;
    INGOT_NO_UNROLL
    for (int chunk = 0; chunk < chunks; ++chunk) {
      const Mbarrier done = full()[buffers + chunk];
      done.arrive_expecting(chunk_bytes);
      INGOT_NO_UNROLL
      for (int i = 0; i < taps * slots; ++i) {
        // The first slot takes the tap that the walk meets last.
        const int deep = problem_.grid.backwards ? i % slots : slots - 1 - i % slots;
        tma_load(weights_at(chunk) + i * slot_bytes, done, weights,
                 (((deep * taps + i / slots) * splits + rank()) * chunks + chunk) * tile_k, row);
      }
    }
  }

  INGOT_DEVICE void produce(const Descriptor& inputs, int warpgroup) const {
    const Share share = share_of(warpgroup);
    const auto group_on = [&](int axis) { return axis == Config::group_axis ? group_ : 0; };
    pdl_wait();
    PipelineState<Config::stages> pipeline;
    walk(share, [&](const typename Grid::Corner& corner, bool exists, int, int) {
      if (!exists) return;
      INGOT_NO_UNROLL
      for (int chunk = 0; chunk < chunks; ++chunk, pipeline.advance()) {
        const int buffer = pipeline.stage * consumers + warpgroup;
        empty()[buffer].wait(pipeline.parity ^ 1);
        full()[buffer].arrive_expecting(patch_bytes);
        tma_load(buffer_at(buffer), full()[buffer], inputs, (rank() * chunks + chunk) * tile_k,
                 corner.x - problem_.grid.pads[0], corner.y - problem_.grid.pads[1] + group_on(2),
                 corner.layer + group_on(1), corner.image + group_on(0));
      }
    });
    // A block must outlive its loads, though it may have no use for the weights.
    if (warpgroup > 0) return;
    for (int chunk = 0; chunk < chunks; ++chunk) full()[buffers + chunk].wait(0);
  }

  /// The assembler serialises wgmmas whose accumulators overlap in part. So a few slots go to registers of
  /// their own, by way of a zero that it cannot see through.
  template <int count>
  static INGOT_DEVICE void copy_slots(Accumulator* to, const Accumulator* from) {
    const int zero = count == slots * slot_size ? 0 : block_id(2);
    INGOT_UNROLL
    for (int i = 0; i < count; ++i) to[i] = bit_cast<Accumulator>(bit_cast<int>(from[i]) ^ zero);
  }

  template <int low, int high>
  static INGOT_DEVICE void multiply(Accumulator (&all)[slots * slot_size],
                                    PipelineState<Config::stages>& pipeline, int warpgroup) {
    constexpr int count = (high - low) * slot_size;
    Accumulator acc[count];
    copy_slots<count>(acc, all + low * slot_size);
    int previous = 0;
    pin(acc);
    INGOT_UNROLL
    for (int chunk = 0; chunk < chunks; ++chunk, pipeline.advance()) {
      const int buffer = pipeline.stage * consumers + warpgroup;
      const u64 a = wgmma_descriptor<Config::row_bytes, pitch>(buffer_at(buffer));
      const u64 b = wgmma_descriptor<Config::row_bytes>(weights_at(chunk) + low * slot_bytes);
      full()[buffers + chunk].wait(0);
      full()[buffer].wait(pipeline.parity);
      wgmma_fence();
      INGOT_UNROLL
      for (int tap = 0; tap < taps; ++tap) {
        const int start = tap / Config::taps_across * Config::dilation_down * line_bytes +
                          tap % Config::taps_across * Config::dilation_across * Config::row_bytes;
        INGOT_UNROLL
        for (int byte = 0; byte < Config::row_bytes; byte += 32) {
          if (chunk * Config::row_bytes + byte >= Config::pixel_bytes) break;
          Wgmma::run(acc, a + (start + byte) / 16, b + (tap * slots * slot_bytes + byte) / 16, true);
        }
      }
      wgmma_commit();
      if (chunk > 0) {
        wgmma_wait<1>();
        if (lane_id() == 0) empty()[previous].arrive();
      }
      previous = buffer;
    }
    wgmma_wait<0>();
    if (lane_id() == 0) empty()[previous].arrive();
    pin(acc);
    copy_slots<count>(all + low * slot_size, acc);
  }

  /// Only the ends of a walk leave slots out.
  template <int low = 0, int high = slots>
  static INGOT_DEVICE void multiply_slots(int first, int end, Accumulator (&acc)[slots * slot_size],
                                          PipelineState<Config::stages>& pipeline, int warpgroup) {
    if constexpr (low + 1 == slots) {
      multiply<low, high>(acc, pipeline, warpgroup);
    } else if (first == low && end == high) {
      multiply<low, high>(acc, pipeline, warpgroup);
    } else if constexpr (high > low + 1) {
      multiply_slots<low, high - 1>(first, end, acc, pipeline, warpgroup);
    } else {
      multiply_slots<low + 1, slots>(first, end, acc, pipeline, warpgroup);
    }
  }

  INGOT_DEVICE void consume(int warpgroup) const {
    const Share share = share_of(warpgroup);
    const int first_column = group_ * problem_.n + column_ + WarpgroupEpilogue::own_column();
    WalkExtras<Epilogue, Config::tile_n / moment_columns> extras(
        args_, block_id() / problem_.n_tiles * consumers + warpgroup, first_column, problem_.n);
    if (share.first >= share.end) return;
    PipelineState<Config::stages> pipeline;
    WarpgroupEpilogue epilogue(args_, (group_ + 1) * problem_.n, column_cache_offset);
    int patch = share.first;
    typename Grid::Place place = problem_.grid.place_of(patch, first_column);
    epilogue.begin(place);
    Accumulator acc[slots * slot_size] = {};
    walk(share, [&](const typename Grid::Corner&, bool exists, int low, int high) {
      epilogue.prepare(first_column);
      if (exists) multiply_slots(low, high, acc, pipeline, warpgroup);
      if constexpr (splits > 1) {
        if (!reduce_split_k(acc, splits, rank(), partials_offset, partials_full())) return;
      }
      if (low == 0) {
        patch += share.step;
        const typename Grid::Place next = problem_.grid.place_of(patch, first_column);
        epilogue.store(reinterpret_cast<typename WarpgroupEpilogue::Accumulators&>(acc), place,
                       patch < share.end, next, extras.for_patch(place.image));
        place = next;
      }
      INGOT_UNROLL
      for (int i = 0; i < slots * slot_size; ++i)
        acc[i] = i < (slots - 1) * slot_size ? acc[i + slot_size] : 0;
    });
    extras.finish();
  }

  const Arguments& args_;
  const PatchProblem<Config> problem_;
  int group_;
  /// Within the group.
  int column_;
};
