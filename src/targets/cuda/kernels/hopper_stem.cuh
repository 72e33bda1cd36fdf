// A network's first convolution, which reads the image where and as the caller has it, on Hopper.
//
// It is a persistent implicit GEMM with no producer warp, since TMA cannot convert or normalise pixels. A
// block keeps all the weights, and each warpgroup takes patches of 8 by 8 outputs. Each of its threads takes
// one of the patch's cells, which are the pixels that one stride covers, through the generated prologue, and
// loads the next patch's while this one is multiplied and stored. In shared memory a patch is unswizzled
// planes with 16 bytes of each cell, so either half of a wgmma's K may be any plane of any tap.
//
// Config gives: tile_n; chunks (of 128 bytes, in a column's weights); warpgroups; width, height (of a patch,
// in cells); stride_across, stride_down; pixel_words; planes; halves (an even number); source_of(word), which
// is the word of a cell that a word of the planes holds, or -1 for zeros; and start_of(half), which is where
// in a patch the first output finds that half, and grows with it.
#pragma once

#include "kernels/hopper_epilogue.cuh"
#include "kernels/hopper_patch_grid.cuh"

/// Axis 0 is the width.
struct StemProblem {
  PatchGrid<> grid;
  int inputs[2];
  int n;
};

template <class Config, class Wgmma, class Prologue, class Epilogue>
class HopperStem {
 public:
  INGOT_DEVICE HopperStem(const Arguments& args, const StemProblem& problem)
      : args_(args), problem_(problem) {}

  INGOT_DEVICE void run(const Descriptor& weights) const {
    pdl_launch_dependents();
    if (thread_id() == 0) has_weights().initialize(1);
    publish_mbarriers<false>();
    if (thread_id() == 0) {
      has_weights().arrive_expecting(weight_bytes);
      INGOT_UNROLL
      for (int chunk = 0; chunk < Config::chunks; ++chunk)
        tma_load(address_of(chunk * chunk_bytes), has_weights(), weights, chunk * chunk_k, 0);
    }
    consume(warpgroup_id());
  }

 private:
  using WarpgroupEpilogue = TileEpilogue<Epilogue, 1, Config::tile_n>;
  using Part = typename Prologue::Part;
  using Words = Vector<u32, 4>;

  static constexpr int width = Config::width;
  static_assert(width * Config::height <= warpgroup_threads);
  static constexpr int cell_pixels = Config::stride_across * Config::stride_down;
  static constexpr int pixel_parts = Config::pixel_words / Part::word_count;
  static constexpr int chunk_k = 32 * Part::per_word;
  static constexpr int chunk_bytes = Config::tile_n * 128;
  static constexpr int weight_bytes = Config::chunks * chunk_bytes;
  static constexpr int patch_bytes = Config::planes * 16 * warpgroup_threads;
  static constexpr int column_cache_offset = weight_bytes + Config::warpgroups * patch_bytes;

  static INGOT_DEVICE u32 address_of(int offset) { return shared_address(shared_memory()) + offset; }
  static INGOT_DEVICE Mbarrier has_weights() {
    return {
        address_of(column_cache_offset + 4 * Config::warpgroups * WarpgroupEpilogue::shared_bytes_per_warp)};
  }

  struct Fetched {
    typename Prologue::Pixel pixels[cell_pixels];
    /// False in the convolution's padding, and for a thread past the patch's end.
    bool exists[cell_pixels];
  };

  INGOT_DEVICE Fetched fetch(int patch) const {
    const PatchGrid<>& grid = problem_.grid;
    const u32 thread = static_cast<u32>(thread_id()) % warpgroup_threads;
    const PatchGrid<>::Corner corner = grid.corner_of(patch);
    const bool has_cell = patch < grid.count && thread < width * Config::height;
    Fetched fetched{};
    INGOT_UNROLL
    for (int i = 0; i < cell_pixels; ++i) {
      const u32 x =
          (corner.x + thread % width) * Config::stride_across + i % Config::stride_across - grid.pads[0];
      const u32 y =
          (corner.y + thread / width) * Config::stride_down + i / Config::stride_across - grid.pads[1];
      fetched.exists[i] = has_cell && x < problem_.inputs[0] && y < problem_.inputs[1];
      if (fetched.exists[i])
        fetched.pixels[i] =
            Prologue::load(args_, (corner.image * problem_.inputs[1] + y) * problem_.inputs[0] + x);
    }
    return fetched;
  }

  static INGOT_DEVICE void sync_warpgroup(int warpgroup) {
    asm volatile("bar.sync %0, 128;" ::"r"(1 + warpgroup) : "memory");
  }

  /// Returns once the whole warpgroup has written its cells to the patch at `offset`.
  INGOT_DEVICE void deposit(const Fetched& fetched, int offset, int warpgroup) const {
    Part parts[cell_pixels * pixel_parts] = {};
    INGOT_UNROLL
    for (int i = 0; i < cell_pixels; ++i) {
      if (fetched.exists[i]) Prologue::compute(args_, fetched.pixels[i], parts + i * pixel_parts);
    }
    Words* cell = reinterpret_cast<Words*>(shared_memory() + offset) +
                  static_cast<u32>(thread_id()) % warpgroup_threads;
    INGOT_UNROLL
    for (int plane = 0; plane < Config::planes; ++plane) {
      Words held{};
      INGOT_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int source = Config::source_of(4 * plane + i);
        if (source >= 0) held.words[i] = parts[source / Part::word_count].words[source % Part::word_count];
      }
      cell[plane * warpgroup_threads] = held;
    }
    fence_async_proxy();
    sync_warpgroup(warpgroup);
  }

  static INGOT_DEVICE void start_wgmmas(typename WarpgroupEpilogue::Accumulators& acc, int offset) {
    const u64 cells = wgmma_descriptor<16, 16 * width>(address_of(offset), 0);
    const u64 b = wgmma_descriptor<128>(address_of(0));
    wgmma_fence();
    INGOT_UNROLL
    for (int half = 0; half < Config::halves; half += 2) {
      const int start = Config::start_of(half);
      Wgmma::run(acc[0], cells + start / 16 + panel_field(Config::start_of(half + 1) - start),
                 b + half / 8 * chunk_bytes / 16 + half % 8, half > 0);
    }
    wgmma_commit();
  }

  INGOT_DEVICE void consume(int warpgroup) const {
    const PatchGrid<>& grid = problem_.grid;
    const int first_column = WarpgroupEpilogue::own_column();
    int patch = block_id() * Config::warpgroups + warpgroup;
    if (patch >= grid.count) return;
    WarpgroupEpilogue epilogue(args_, problem_.n, column_cache_offset);
    PatchGrid<>::Place place = grid.place_of(patch, first_column);
    epilogue.begin(place);
    Fetched fetched = fetch(patch);
    has_weights().wait(0);
    const int offset = weight_bytes + warpgroup * patch_bytes;
    INGOT_NO_UNROLL
    while (patch < grid.count) {
      deposit(fetched, offset, warpgroup);
      patch += block_count() * Config::warpgroups;
      fetched = fetch(patch);
      epilogue.prepare(first_column);
      typename WarpgroupEpilogue::Accumulators acc;
      start_wgmmas(acc, offset);
      const PatchGrid<>::Place next = grid.place_of(patch, first_column);
      wgmma_wait<0>();
      pin(acc[0]);
      // Now no warp still reads the patch that the next one replaces.
      sync_warpgroup(warpgroup);
      epilogue.store(acc, place, patch < grid.count, next);
      place = next;
    }
  }

  const Arguments& args_;
  const StemProblem problem_;
};
