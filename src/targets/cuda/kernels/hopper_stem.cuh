// A network's first convolution, which reads the image where and as the caller has it, on Hopper.
//
// A block keeps all the weights, and each warpgroup takes patches of 8 by 8 outputs. Each of its threads
// takes one of the patch's input pixels through the generated prologue, and loads the next patch's while this
// one is multiplied and stored. In shared memory a patch is unswizzled planes with 16 bytes of each pixel, so
// either half of a product's depth may be any plane of any tap.
//
// Config gives: columns; chunks (of 128 bytes, in a column's weights); planes; taps_across, taps_down,
// dilation_across, dilation_down; warpgroups.
#pragma once

#include "kernels/hopper_epilogue.cuh"
#include "kernels/hopper_patch_grid.cuh"

/// Axis 0 is the width.
struct StemProblem {
  PatchGrid grid;
  int inputs[2];
  int columns;
};

template <class Config, class Product, class Prologue, class Epilogue>
class HopperStem {
 public:
  INGOT_DEVICE HopperStem(const Arguments& args, const StemProblem& problem)
      : args_(args), problem_(problem) {}

  INGOT_DEVICE void run(const Descriptor& weights) const {
    allow_later_kernels();
    if (thread_id() == 0) has_weights().initialize(1);
    publish_barriers<false>();
    if (thread_id() == 0) {
      has_weights().arrive_expecting(weight_bytes);
      INGOT_UNROLL
      for (int chunk = 0; chunk < Config::chunks; ++chunk)
        copy_box(address_of(chunk * chunk_bytes), has_weights(), weights, chunk * chunk_depth, 0);
    }
    work(warpgroup_id());
  }

 private:
  using Finisher = TileEpilogue<Epilogue, 1, Config::columns>;
  using Part = typename Prologue::Part;

  static constexpr int width = 8 + (Config::taps_across - 1) * Config::dilation_across;
  static constexpr int height = 8 + (Config::taps_down - 1) * Config::dilation_down;
  static_assert(width * height <= warpgroup_threads);
  static constexpr int chunk_depth = 8 * Part::word_count * Part::per_word;
  static constexpr int chunk_bytes = Config::columns * 128;
  static constexpr int weight_bytes = Config::chunks * chunk_bytes;
  /// Of 16 bytes of depth. A product takes two, so a plane of zeros makes up an odd count.
  static constexpr int halves = Config::taps_across * Config::taps_down * Config::planes;
  static constexpr int planes = Config::planes + halves % 2;
  static constexpr int plane_bytes = 16 * warpgroup_threads;
  static constexpr int patch_bytes = planes * plane_bytes;
  static constexpr int shelves_offset = weight_bytes + 2 * Config::warpgroups * patch_bytes;

  static INGOT_DEVICE u32 address_of(int offset) { return shared_address(shared_memory()) + offset; }
  static INGOT_DEVICE Barrier has_weights() {
    return {address_of(shelves_offset + 4 * Config::warpgroups * Finisher::shared_bytes_per_warp)};
  }

  /// Where, in a patch, the first output finds this half. It grows from each even half to the next.
  static INGOT_DEVICE constexpr int start_of(int half) {
    if (half == halves) return Config::planes * plane_bytes;
    const int tap = half / Config::planes;
    return half % Config::planes * plane_bytes +
           16 * (tap / Config::taps_across * Config::dilation_down * width +
                 tap % Config::taps_across * Config::dilation_across);
  }

  struct Fetched {
    typename Prologue::Pixel pixel;
    /// False in the convolution's padding, and for a thread past the patch's end.
    bool exists;
  };

  INGOT_DEVICE Fetched fetch(int patch) const {
    const PatchGrid& grid = problem_.grid;
    const int thread = static_cast<u32>(thread_id()) % warpgroup_threads;
    const PatchGrid::Corner corner = grid.corner_of(patch);
    const u32 x = corner.x - grid.pads[0] + thread % width;
    const u32 y = corner.y - grid.pads[1] + thread / width;
    Fetched fetched{};
    fetched.exists =
        patch < grid.count && thread < width * height && x < problem_.inputs[0] && y < problem_.inputs[1];
    if (fetched.exists)
      fetched.pixel = Prologue::load(args_, (corner.image * problem_.inputs[1] + y) * problem_.inputs[0] + x);
    return fetched;
  }

  /// Returns once the whole warpgroup has written its pixels to the patch at `offset`.
  INGOT_DEVICE void deposit(const Fetched& fetched, int offset, int warpgroup) const {
    Part parts[planes] = {};
    if (fetched.exists) Prologue::compute(args_, fetched.pixel, parts);
    Part* pixel =
        reinterpret_cast<Part*>(shared_memory() + offset) + static_cast<u32>(thread_id()) % warpgroup_threads;
    INGOT_UNROLL
    for (int plane = 0; plane < planes; ++plane) pixel[plane * warpgroup_threads] = parts[plane];
    publish_to_products();
    asm volatile("bar.sync %0, 128;" ::"r"(1 + warpgroup) : "memory");
  }

  static INGOT_DEVICE void start_products(typename Finisher::Sums& sums, int offset) {
    const u64 pixels = matrix_at<16, 16 * width>(address_of(offset), 0);
    const u64 columns = matrix_at<128>(address_of(0));
    begin_products();
    INGOT_UNROLL
    for (int half = 0; half < halves; half += 2) {
      Product::run(sums[0], pixels + start_of(half) / 16 + panel_field(start_of(half + 1) - start_of(half)),
                   columns + half / 8 * chunk_bytes / 16 + half % 8, half > 0);
    }
    commit_products();
  }

  INGOT_DEVICE void work(int warpgroup) const {
    const PatchGrid& grid = problem_.grid;
    const int first_column = Finisher::own_column();
    int patch = block_id() * Config::warpgroups + warpgroup;
    if (patch >= grid.count) return;
    Finisher finisher(args_, problem_.columns, shelves_offset);
    PatchGrid::Place place = grid.place_of(patch, first_column);
    finisher.begin(place);
    Fetched fetched = fetch(patch);
    has_weights().wait(0);
    // With two buffers, the barrier for one patch also shows that every warp is done with the patch before.
    INGOT_NO_UNROLL
    for (int buffer = 0; patch < grid.count; buffer ^= 1) {
      const int offset = weight_bytes + (2 * warpgroup + buffer) * patch_bytes;
      deposit(fetched, offset, warpgroup);
      patch += block_count() * Config::warpgroups;
      fetched = fetch(patch);
      finisher.prepare(first_column);
      typename Finisher::Sums sums;
      start_products(sums, offset);
      const PatchGrid::Place next = grid.place_of(patch, first_column);
      wait_for_products<0>();
      pin(sums[0]);
      finisher.store(sums, place, patch < grid.count, next);
      place = next;
    }
  }

  const Arguments& args_;
  const StemProblem problem_;
};
