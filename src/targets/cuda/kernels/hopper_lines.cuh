// Grouped 1-D convolutions of stride 1 with long windows, such as a speech model's positional one, on Hopper.
//
// An implicit GEMM would fetch each input again for every tap, and a group has too few filters to repay that.
// Here a block takes one group of a line of outputs. It fetches their inputs once, in planes of 16 channels,
// and a tap is another starting pixel in shared memory. The weights stream through a software pipeline.
//
// Config gives: tile_n, the filters of a group; planes; taps; dilation; slabs, of 64 outputs for each of the
// two consumer warpgroups; boxes, of 64 pixels in a plane; stages.
#pragma once

#include "kernels/hopper_epilogue.cuh"

struct LineProblem {
  int outputs;
  int pad;
  Divisor groups;
  /// In one image.
  Divisor lines;
  LaterWeights later;
};

template <class Config, class Wgmma, class Epilogue>
class HopperLines {
 public:
  INGOT_DEVICE HopperLines(const Arguments& args, const LineProblem& problem)
      : args_(args),
        problem_(problem),
        group_(problem.groups.remainder(block_id())),
        first_(problem.lines.remainder(problem.groups.divide(block_id())) * consumers * slabs * 64),
        image_(problem.lines.divide(problem.groups.divide(block_id()))) {}

  INGOT_DEVICE void run(const Descriptor& inputs, const Descriptor& weights) const {
    pdl_launch_dependents();
    if (thread_id() == 0) full().template initialize_run<stages + 1>(1);
    if (thread_id() == wave_size) empty().template initialize_run<stages>(4 * consumers);
    publish_mbarriers<false>();
    const int warpgroup = warpgroup_id();
    if (warpgroup < consumers) {
      consume(warpgroup);
    } else if (is_elected()) {
      produce(inputs, weights);
    }
  }

 private:
  static constexpr int consumers = 2;
  static constexpr int stages = Config::stages;
  static constexpr int slabs = Config::slabs;
  static constexpr int pixel_bytes = 32;
  static constexpr int plane_bytes = Config::boxes * 64 * pixel_bytes;
  static constexpr int stage_bytes = Config::tile_n * 128;
  /// A step is one wgmma's K, which is one plane of one tap. A stage has four.
  static constexpr int steps = Config::taps * Config::planes;
  static constexpr int k_tiles = (steps + 3) / 4;
  using WarpgroupEpilogue = TileEpilogue<Epilogue, slabs, Config::tile_n>;
  using Accumulators = typename WarpgroupEpilogue::Accumulators;

  struct Place {
    int first_column;
    int first_row;
    int end;

    INGOT_DEVICE int number(int r) const { return first_row + r / 2 * 64 + r % 2 * 8; }
    INGOT_DEVICE bool has(int r) const { return number(r) < end; }
    INGOT_DEVICE int row(int r) const { return smaller(number(r), end - 1); }
  };

  static INGOT_DEVICE u32 stage_at(int stage) {
    return shared_address(shared_memory()) + stage * stage_bytes;
  }
  static INGOT_DEVICE u32 plane_at(int plane) { return stage_at(stages) + plane * plane_bytes; }
  /// One for each stage, and then one for the inputs.
  static INGOT_DEVICE Mbarrier full() { return {plane_at(Config::planes)}; }
  static INGOT_DEVICE Mbarrier empty() { return full()[stages + 1]; }

  INGOT_DEVICE void produce(const Descriptor& inputs, const Descriptor& weights) const {
    PipelineState<stages> pipeline;
    INGOT_NO_UNROLL
    for (int i = 0; i < k_tiles; ++i, pipeline.advance()) {
      empty()[pipeline.stage].wait(pipeline.parity ^ 1);
      full()[pipeline.stage].arrive_expecting(stage_bytes);
      tma_load(stage_at(pipeline.stage), full()[pipeline.stage], weights, 64 * i, group_ * Config::tile_n);
      if (i + 1 == smaller(stages, k_tiles)) load_inputs(inputs);
    }
  }

  INGOT_DEVICE void load_inputs(const Descriptor& inputs) const {
    pdl_wait();
    full()[stages].arrive_expecting(Config::planes * plane_bytes);
    INGOT_NO_UNROLL
    for (int i = 0; i < Config::planes * Config::boxes; ++i) {
      tma_load(plane_at(0) + i * 64 * pixel_bytes, full()[stages], inputs,
               16 * (group_ * Config::planes + i / Config::boxes),
               first_ - problem_.pad + i % Config::boxes * 64, 0, image_);
    }
  }

  template <int count>
  static INGOT_DEVICE void multiply(Accumulators& acc, int k_tile, int warpgroup,
                                    PipelineState<stages>& pipeline) {
    const u64 a = wgmma_descriptor<pixel_bytes>(plane_at(0) + warpgroup * slabs * 64 * pixel_bytes);
    const u64 b = wgmma_descriptor<128>(stage_at(pipeline.stage));
    full()[pipeline.stage].wait(pipeline.parity);
    wgmma_fence();
    INGOT_UNROLL
    for (int i = 0; i < count; ++i) {
      const u32 step = 4 * k_tile + i;
      const u32 start =
          step % Config::planes * plane_bytes + step / Config::planes * Config::dilation * pixel_bytes;
      INGOT_UNROLL
      for (int slab = 0; slab < slabs; ++slab)
        Wgmma::run(acc[slab], a + (start + slab * 64 * pixel_bytes) / 16, b + 2 * i, step > 0);
    }
    wgmma_commit();
    wgmma_wait<1>();
    if (k_tile > 0 && lane_id() == 0) empty()[(pipeline.stage + stages - 1) % stages].arrive();
    pipeline.advance();
  }

  INGOT_DEVICE void consume(int warpgroup) const {
    const int start = image_ * problem_.outputs;
    const Place place = {group_ * Config::tile_n + WarpgroupEpilogue::own_column(),
                         start + first_ + warpgroup * slabs * 64 + wave_id() % 4 * 16 + lane_id() / 4,
                         start + problem_.outputs};
    WarpgroupEpilogue epilogue(args_, problem_.groups.value * Config::tile_n, 0);
    epilogue.begin(place);
    epilogue.prepare(place.first_column);
    full()[stages].wait(0);
    Accumulators acc;
    PipelineState<stages> pipeline;
    INGOT_NO_UNROLL
    for (int i = 0; i < steps / 4; ++i) multiply<4>(acc, i, warpgroup, pipeline);
    if constexpr (steps % 4 != 0) multiply<steps % 4>(acc, steps / 4, warpgroup, pipeline);
    wgmma_wait<0>();
    INGOT_UNROLL
    for (int slab = 0; slab < slabs; ++slab) pin(acc[slab]);
    if (wave_id() == 0) problem_.later.prefetch(block_id(), block_count());
    epilogue.store(acc, place, false, place);
  }

  const Arguments& args_;
  const LineProblem problem_;
  const int group_;
  const int first_;
  const int image_;
};
