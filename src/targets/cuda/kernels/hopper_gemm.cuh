// Matmul and implicit-GEMM convolution with constant weights, on Hopper.
//
// Blocks are persistent. One warp feeds a ring of stages through the copy engine, each stage holding
// `row_bytes` of depth for a tile's rows and columns. Teams of warpgroups take the block's tiles in turn, so
// that one team's epilogue runs under another's products.
//
// Config gives: rows, columns, row_bytes, stages; teams, warpgroups (in a team); element_bytes; windowed
// (rows are a convolution's windows); paired (clusters of two blocks share the weights); split (a cluster
// shares one tile's depth); producer_registers, consumer_registers.
#pragma once

#include "kernels/hopper_epilogue.cuh"

struct GemmProblem {
  int rows;
  int columns;
  /// Stages of depth: taps times `chunks`.
  int steps;
  /// Blocks that share one tile's depth.
  int splits;
  /// Tiles, or pairs of tiles, down the rows; and how many of those are finished before the next columns
  /// start.
  int row_tiles;
  int column_tiles;
  int band;
  bool backwards;
};

/// Where a convolution's windows are. Axis 0 is the width.
struct Windows {
  Divisor outputs[2];
  int strides[2];
  int pads[2];
  int dilations[2];
  int taps_across;
  int chunks;
};

template <class Config, class Wgmma, class Epilogue>
class HopperGemm {
 public:
  INGOT_DEVICE HopperGemm(const Arguments& args, const GemmProblem& problem)
      : args_(args), problem_(problem) {
    const int cluster = Config::multicast ? 2 : Config::split ? problem.splits : 1;
    rank_ = block_id() % cluster;
    first_tile_ = block_id() / cluster;
    tile_stride_ = block_count() / cluster;
    first_step_ = Config::split ? problem.steps * rank_ / cluster : 0;
    step_count_ = Config::split ? problem.steps * (rank_ + 1) / cluster - first_step_ : problem.steps;
  }

  INGOT_DEVICE void run(const Descriptor& inputs, const Descriptor& weights, const Windows& windows) {
    pdl_launch_dependents();
    const int warpgroup = warpgroup_id();
    if (thread_id() == consumers * warpgroup_threads) {
      prefetch_descriptor(weights);
      prefetch_descriptor(inputs);
    }
    if (thread_id() < stages) {
      full()[thread_id()].initialize(1);
      empty()[thread_id()].initialize(4 * Config::warpgroups * (Config::multicast ? 2 : 1));
    }
    if (thread_id() < 4) turn()[thread_id()].initialize(Config::split ? 1 : 4 * Config::warpgroups);
    publish_barriers<Config::multicast || Config::split>();

    if (warpgroup == consumers) {
      give_up_registers<Config::producer_registers>();
      if (shuffle(wave_id(), 0) % 4 == 0 && is_elected()) load(inputs, weights, windows);
    } else {
      take_registers<Config::consumer_registers>();
      work(warpgroup / Config::warpgroups, warpgroup % Config::warpgroups);
    }
  }

 private:
  using Sum = typename Epilogue::Result;

  static constexpr int stages = Config::stages;
  static constexpr int consumers = Config::teams * Config::warpgroups;
  static constexpr int depth = Config::row_bytes / Config::element_bytes;
  static constexpr int input_bytes = Config::rows * Config::row_bytes;
  static constexpr int stage_bytes = input_bytes + Config::columns * Config::row_bytes;
  /// Products of 64 rows that each warpgroup does for one tile.
  static constexpr int slabs = Config::rows / Config::warpgroups / 64;
  static constexpr int sum_count = Config::columns / 2;
  using Finisher = TileEpilogue<Epilogue, slabs, Config::columns>;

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
  /// One for each team, which may then start its products; or with a split, one for each warp's incoming
  /// sums.
  static INGOT_DEVICE Mbarrier turn() { return full()[2 * stages]; }
  static constexpr int shelves_offset = stages * stage_bytes + 16 * stages + 32;
  static constexpr int incoming_sums_offset =
      shelves_offset + 4 * consumers * Finisher::shared_bytes_per_warp;

  INGOT_DEVICE int tile_count() const { return problem_.row_tiles * problem_.column_tiles; }

  INGOT_DEVICE Corner corner_of(u32 tile) const {
    const u32 band_tiles = problem_.band * problem_.column_tiles;
    const u32 top = tile / band_tiles * problem_.band;
    const u32 height = smaller<u32>(problem_.band, problem_.row_tiles - top);
    const u32 within = tile % band_tiles;
    const int place = top + within % height;
    const int row_tile = problem_.backwards ? problem_.row_tiles - 1 - place : place;
    return {(Config::multicast ? 2 * row_tile + rank_ : row_tile) * Config::rows,
            static_cast<int>(within / height) * Config::columns};
  }

  INGOT_DEVICE void load_weights(const Descriptor& weights, int stage, int step, int column) const {
    full()[stage].arrive_expecting(stage_bytes);
    const u32 to = stage_at(stage) + input_bytes;
    if constexpr (Config::multicast) {
      const int share = rank_ * (Config::columns / 2);
      tma_load_multicast(to + share * Config::row_bytes, full()[stage], weights, step * depth,
                         column + share);
    } else {
      tma_load(to, full()[stage], weights, step * depth, column);
    }
  }

  INGOT_DEVICE void load(const Descriptor& inputs, const Descriptor& weights, const Windows& windows) const {
    Corner corner = corner_of(first_tile_);
    int preloaded = smaller(stages, step_count_);
    for (int i = 0; i < preloaded; ++i) load_weights(weights, i, first_step_ + i, corner.column);
    if (!Config::multicast && corner.row == 0 && tile_count() <= tile_stride_) {
      for (int i = preloaded; i < step_count_; ++i)
        tma_prefetch(weights, (first_step_ + i) * depth, corner.column);
    }
    const int first_tap = Config::windowed && Config::split ? first_step_ / windows.chunks : 0;
    const int first_tap_y = Config::windowed && Config::split ? first_tap / windows.taps_across : 0;
    pdl_wait();

    PipelineState<stages> pipeline;
    for (int tile = first_tile_;;) {
      // The second of a pair may have no rows. It reads the first rows, so that its partner still gets the
      // weights.
      const int row = corner.row < problem_.rows ? corner.row : 0;
      const int line = windows.outputs[0].divide(row);
      const int image = windows.outputs[1].divide(line);
      const int x = (row - line * windows.outputs[0].value) * windows.strides[0] - windows.pads[0];
      const int y = (line - image * windows.outputs[1].value) * windows.strides[1] - windows.pads[1];
      int chunk = first_step_ - first_tap * windows.chunks;
      int tap_x = first_tap - first_tap_y * windows.taps_across;
      int tap_y = first_tap_y;

      INGOT_NO_UNROLL
      for (int i = 0; i < step_count_; ++i, pipeline.advance()) {
        if (i >= preloaded) {
          empty()[pipeline.stage].wait(pipeline.parity ^ 1);
          load_weights(weights, pipeline.stage, first_step_ + i, corner.column);
        }
        if constexpr (Config::windowed) {
          tma_load_im2col(stage_at(pipeline.stage), full()[pipeline.stage], inputs, chunk * depth, x, y,
                          image, tap_x * windows.dilations[0], tap_y * windows.dilations[1]);
          if (++chunk == windows.chunks) {
            chunk = 0;
            if (++tap_x == windows.taps_across) {
              tap_x = 0;
              ++tap_y;
            }
          }
        } else {
          tma_load(stage_at(pipeline.stage), full()[pipeline.stage], inputs, (first_step_ + i) * depth, row);
        }
      }
      preloaded = 0;
      tile += tile_stride_;
      if (tile >= tile_count()) break;
      corner = corner_of(tile);
    }

    if constexpr (Config::multicast) {
      // The block must outlive its partner's last arrivals on its barriers.
      for (int i = 0; i < stages; ++i, pipeline.advance()) empty()[pipeline.stage].wait(pipeline.parity ^ 1);
    }
  }

  INGOT_DEVICE void release(int stage) const {
    if constexpr (Config::multicast) {
      if (lane_id() < 2) empty()[stage].arrive_in_block(lane_id());
    } else if (lane_id() == 0) {
      empty()[stage].arrive();
    }
  }

  INGOT_DEVICE void multiply(Sum (&sums)[slabs][sum_count], PipelineState<stages>& pipeline, int team,
                             int warpgroup) const {
    int previous = 0;
    INGOT_NO_UNROLL
    for (int i = 0; i < step_count_; ++i, pipeline.advance()) {
      const u64 rows = wgmma_descriptor<Config::row_bytes>(stage_at(pipeline.stage) +
                                                           warpgroup * (input_bytes / Config::warpgroups));
      const u64 columns = wgmma_descriptor<Config::row_bytes>(stage_at(pipeline.stage) + input_bytes);
      full()[pipeline.stage].wait(pipeline.parity);
      wgmma_fence();
      INGOT_UNROLL
      for (int byte = 0; byte < Config::row_bytes; byte += 32) {
        INGOT_UNROLL
        for (int slab = 0; slab < slabs; ++slab) {
          Wgmma::run(sums[slab], rows + (slab * 64 * Config::row_bytes + byte) / 16, columns + byte / 16,
                     byte > 0 || i > 0);
        }
      }
      wgmma_commit();
      wgmma_wait<1>();
      if (i > 0) release(previous);
      previous = pipeline.stage;
    }
    if (Config::teams > 1 && lane_id() == 0) turn()[team + 1 == Config::teams ? 0 : team + 1].arrive();
    wgmma_wait<0>();
    release(previous);
    INGOT_UNROLL
    for (int slab = 0; slab < slabs; ++slab) pin(sums[slab]);
  }

  /// Warp w of every block sends its sums to block w % splits, which adds them in the order of rank.
  /// Returns whether this warp holds the total.
  INGOT_DEVICE bool add_across_cluster(Sum (&sums)[sum_count]) const {
    constexpr int warp_bytes = sum_count * 32 * 4;
    const int warp = shuffle(wave_id(), 0);
    const int owner = warp % problem_.splits;
    const int others = problem_.splits - 1;
    const int slots = incoming_sums_offset + warp / problem_.splits * others * warp_bytes + lane_id() * 16;
    if (rank_ != owner) {
      const u32 slot = in_block(stage_at(0) + slots + (rank_ - (rank_ > owner ? 1 : 0)) * warp_bytes, owner);
      const u32 barrier = in_block(turn()[warp].address, owner);
      INGOT_UNROLL
      for (int i = 0; i < sum_count; i += 4) send_words(slot + i * 128, barrier, sums + i);
      return false;
    }
    if (lane_id() == 0) turn()[warp].arrive_expecting(others * warp_bytes);
    turn()[warp].wait(0);
    INGOT_NO_UNROLL
    for (int other = 0; other < others; ++other) {
      const auto* slot = reinterpret_cast<const Sum*>(shared_memory() + slots + other * warp_bytes);
      INGOT_UNROLL
      for (int i = 0; i < sum_count; i += 4) {
        const Vector<Sum, 4> part = load_vector<4>(slot + i * 32);
        INGOT_UNROLL
        for (int j = 0; j < 4; ++j) sums[i + j] += part[j];
      }
    }
    return true;
  }

  INGOT_DEVICE Place place_of(int tile, int warpgroup) const {
    const Corner corner = corner_of(smaller(tile, tile_count() - 1));
    return {corner.column + Finisher::own_column(),
            corner.row + warpgroup * 64 * slabs + wave_id() % 4 * 16 + lane_id() / 4, problem_.rows};
  }

  INGOT_DEVICE void work(int team, int warpgroup) const {
    int tile = first_tile_ + team * tile_stride_;
    if (tile >= tile_count()) return;
    PipelineState<stages> pipeline;
    pipeline.advance(team * step_count_);
    int turn_parity = team == 0 ? 1 : 0;
    Finisher finisher(args_, problem_.columns, shelves_offset);
    Place place = place_of(tile, warpgroup);
    finisher.begin(place);
    while (tile < tile_count()) {
      finisher.prepare(place.first_column);
      if constexpr (Config::teams > 1) {
        turn()[team].wait(turn_parity);
        turn_parity ^= 1;
      }
      Sum sums[slabs][sum_count];
      multiply(sums, pipeline, team, warpgroup);
      if constexpr (Config::teams > 1) pipeline.advance((Config::teams - 1) * step_count_);
      if constexpr (Config::split) {
        if (add_across_cluster(sums[0])) finisher.store(sums, place, false, place);
        return;
      }
      tile += Config::teams * tile_stride_;
      const Place next = place_of(tile, warpgroup);
      finisher.store(sums, place, tile < tile_count(), next);
      place = next;
    }
  }

  const Arguments& args_;
  const GemmProblem problem_;
  int rank_;
  int first_tile_;
  int tile_stride_;
  int first_step_;
  int step_count_;
};
