// Two narrow convolutions of stride 1 on Hopper, with the image between them in shared memory: a residual
// block, or a level of a U-Net.
//
// A block keeps both layers' weights, and walks down strips of the image. A line of a strip is the 64 rows of
// a wgmma, and a tap is another starting pixel in one of a few lines, as in kernels/hopper_patches.cuh. A
// producer warp fills a ring with lines of the input. The first layer's warpgroups take its lines in turn,
// and fill a second ring, with zeros where the second layer has its padding. That layer's warpgroups read it
// in the same way. Their last few outputs of a line would read past its end, and belong to the next strip.
//
// Config gives: `members`, the warpgroups of each layer; the type Middle; has_constant_columns;
// barriers_offset; and the layers First and Last. Each has: taps_across, taps_down, dilation_across,
// dilation_down; row_bytes, pixel_bytes and element_bytes of its input; tile_n, run and entry_bytes of its
// results; `lines` of `line_bytes` in its ring; and the offsets of that, its weights and its ColumnCache.
#pragma once

#include "kernels/conv/slab_results.cuh"
#include "kernels/hopper.cuh"

/// Axis 0 is the width.
struct PairProblem {
  struct Layer {
    int outputs[2];
    int pads[2];
    int n;
  };

  Layer first;
  Layer last;
  int images;
  int strips;
  /// The lines of outputs in a walk. A strip's last one may have fewer.
  int walk_lines;
  bool backwards;
};

/// A layer's ring of lines, which are numbered through all of a block's walks.
template <class Layer>
struct LineRing {
  /// One that is full and one that is empty for each line, and one for the layer's weights.
  static constexpr int barrier_count = 2 * Layer::lines + 1;
  /// The lines that a window spans.
  static constexpr int span = (Layer::taps_down - 1) * Layer::dilation_down + 1;

  Mbarrier barriers;

  static INGOT_DEVICE int offset_of(u32 line) {
    return Layer::ring_offset + line % Layer::lines * Layer::line_bytes;
  }
  static INGOT_DEVICE int parity_of(u32 line) { return line / Layer::lines & 1; }
  INGOT_DEVICE Mbarrier full(u32 line) const { return barriers[line % Layer::lines]; }
  INGOT_DEVICE Mbarrier empty(u32 line) const { return barriers[Layer::lines + line % Layer::lines]; }
  INGOT_DEVICE Mbarrier has_weights() const { return barriers[2 * Layer::lines]; }
  INGOT_DEVICE void wait_for_room(u32 line) const { empty(line).wait(parity_of(line) ^ 1); }

  INGOT_DEVICE void initialize(int writers, int readers) const {
    full(0).template initialize_run<Layer::lines>(writers);
    empty(0).template initialize_run<Layer::lines>(readers);
    has_weights().initialize(1);
  }
};

/// Every warp of a layer releases every line, whether or not it has read it. It does so only once the line
/// has arrived, or its release could count towards the line that had the buffer before.
template <class Layer>
class LineReader {
 public:
  explicit INGOT_DEVICE LineReader(LineRing<Layer> ring) : ring_(ring) {}

  INGOT_DEVICE void wait_until(int end) {
    INGOT_NO_UNROLL
    for (; arrived_ < end; ++arrived_) ring_.full(arrived_).wait(ring_.parity_of(arrived_));
  }

  INGOT_DEVICE void release_until(int end) {
    INGOT_NO_UNROLL
    for (; released_ < end; ++released_) {
      wait_until(released_ + 1);
      sync_wave();
      if (lane_id() == 0) ring_.empty(released_).arrive();
    }
  }

 private:
  const LineRing<Layer> ring_;
  int arrived_ = 0;
  int released_ = 0;
};

/// `FirstEpilogue` keeps what it computes.
template <class Config, class FirstWgmma, class FirstEpilogue, class LastWgmma, class LastEpilogue>
class ConvPair {
 public:
  INGOT_DEVICE ConvPair(const Arguments& args, const PairProblem& problem) : args_(args), problem_(problem) {}

  INGOT_DEVICE void run(const Descriptor& inputs, const Descriptor& first_weights,
                        const Descriptor& last_weights) const {
    pdl_launch_dependents();
    const int warpgroup = warpgroup_id();
    if (thread_id() == consumer_threads) {
      prefetch_descriptor(first_weights);
      prefetch_descriptor(inputs);
      prefetch_descriptor(last_weights);
    }
    if (thread_id() == 0) input_ring().initialize(1, 4 * members);
    if (thread_id() == wave_size) middle_ring().initialize(4, 4 * members);
    publish_mbarriers<false>();

    if (warpgroup == 2 * members) {
      if (is_elected()) produce(inputs, first_weights, last_weights);
      return;
    }
    if constexpr (!Config::has_constant_columns) pdl_wait();
    first_columns().template fill<consumer_threads>(args_, 0, problem_.first.n);
    last_columns().template fill<consumer_threads>(args_, 0, problem_.last.n);
    asm volatile("bar.sync 1, %0;" ::"n"(consumer_threads) : "memory");
    pdl_wait();
    if (warpgroup < members) {
      run_first(warpgroup);
    } else {
      run_last(warpgroup - members);
    }
  }

 private:
  using First = typename Config::First;
  using Last = typename Config::Last;
  using FirstResults = SlabResults<FirstEpilogue, First::tile_n, First::run, First::entry_bytes>;
  using LastResults = SlabResults<LastEpilogue, Last::tile_n, Last::run, Last::entry_bytes>;

  static constexpr int members = Config::members;
  static constexpr int consumer_threads = 2 * members * warpgroup_threads;
  static constexpr int strip_width = 64 - (Last::taps_across - 1) * Last::dilation_across;
  static constexpr int input_width = 64 + (First::taps_across - 1) * First::dilation_across;

  static INGOT_DEVICE u32 address_of(int offset) { return shared_address(shared_memory()) + offset; }
  static INGOT_DEVICE LineRing<First> input_ring() { return {{address_of(Config::barriers_offset)}}; }
  static INGOT_DEVICE LineRing<Last> middle_ring() {
    return {input_ring().barriers[LineRing<First>::barrier_count]};
  }
  static INGOT_DEVICE typename FirstResults::Cache first_columns() { return {First::columns_offset}; }
  static INGOT_DEVICE typename LastResults::Cache last_columns() { return {Last::columns_offset}; }

  /// Some lines of a strip of one layer's outputs or inputs, from the pixel (x, y).
  struct Walk {
    int image;
    int x;
    int y;
    int lines;

    /// The inputs that these outputs read.
    template <class Layer>
    INGOT_DEVICE Walk inputs(const PairProblem::Layer& layer) const {
      return {image, x - layer.pads[0], y - layer.pads[1], lines + LineRing<Layer>::span - 1};
    }

    /// Negative for a pixel outside the image.
    INGOT_DEVICE int row_of(const PairProblem::Layer& layer, int line, int pixel) const {
      const u32 across = x + pixel;
      const u32 down = y + line;
      return across < layer.outputs[0] && down < layer.outputs[1]
                 ? (image * layer.outputs[1] + down) * layer.outputs[0] + across
                 : -1;
    }
  };

  /// Calls `visit` with the last layer's outputs in each of the block's walks.
  template <class Visit>
  INGOT_DEVICE void for_each_walk(const Visit& visit) const {
    const int height = problem_.last.outputs[1];
    const u32 in_strip = static_cast<u32>(height + problem_.walk_lines - 1) / problem_.walk_lines;
    const int count = problem_.images * problem_.strips * in_strip;
    INGOT_NO_UNROLL
    for (int i = block_id(); i < count; i += block_count()) {
      const u32 number = problem_.backwards ? count - 1 - i : i;
      const u32 band = number / problem_.strips;
      const int y = band % in_strip * problem_.walk_lines;
      visit(Walk{static_cast<int>(band / in_strip), static_cast<int>(number % problem_.strips) * strip_width,
                 y, smaller(problem_.walk_lines, height - y)});
    }
  }

  template <class Layer>
  static INGOT_DEVICE void load_weights(const Descriptor& weights, LineRing<Layer> ring) {
    constexpr int taps = Layer::taps_across * Layer::taps_down;
    constexpr int tap_bytes = Layer::tile_n * Layer::row_bytes;
    ring.has_weights().arrive_expecting(taps * tap_bytes);
    INGOT_NO_UNROLL
    for (int tap = 0; tap < taps; ++tap) {
      tma_load(address_of(Layer::weights_offset + tap * tap_bytes), ring.has_weights(), weights,
               tap * (Layer::row_bytes / Layer::element_bytes), 0);
    }
  }

  /// The last layer's weights are not needed until the first lines have gone through the first.
  INGOT_DEVICE void produce(const Descriptor& inputs, const Descriptor& first_weights,
                            const Descriptor& last_weights) const {
    const LineRing<First> ring = input_ring();
    load_weights(first_weights, ring);
    pdl_wait();
    int number = 0;
    for_each_walk([&](const Walk& outputs) {
      const Walk walk = outputs.template inputs<Last>(problem_.last).template inputs<First>(problem_.first);
      INGOT_NO_UNROLL
      for (int line = 0; line < walk.lines; ++line, ++number) {
        ring.wait_for_room(number);
        ring.full(number).arrive_expecting(input_width * First::row_bytes);
        tma_load(address_of(ring.offset_of(number)), ring.full(number), inputs, 0, walk.x, walk.y + line,
                 walk.image);
        if (number + 1 == ring.span) load_weights(last_weights, middle_ring());
      }
    });
  }

  /// One line of a layer's outputs, whose windows start in the ring's line `top`.
  template <class Wgmma, class Layer, class Sums>
  static INGOT_DEVICE void multiply(Sums& acc, LineReader<Layer>& reader, int top) {
    constexpr int span = LineRing<Layer>::span;
    const u64 b = wgmma_descriptor<Layer::row_bytes>(address_of(Layer::weights_offset));
    reader.release_until(top);
    reader.wait_until(top + span);
    sync_wave();
    wgmma_fence();
    INGOT_UNROLL
    for (int down = 0; down < Layer::taps_down; ++down) {
      const u64 a = wgmma_descriptor<Layer::row_bytes>(
          address_of(LineRing<Layer>::offset_of(top + down * Layer::dilation_down)));
      INGOT_UNROLL
      for (int across = 0; across < Layer::taps_across; ++across) {
        const int tap = down * Layer::taps_across + across;
        INGOT_UNROLL
        for (int byte = 0; byte < Layer::pixel_bytes; byte += 32) {
          Wgmma::run(acc, a + (across * Layer::dilation_across * Layer::row_bytes + byte) / 16,
                     b + (tap * Layer::tile_n * Layer::row_bytes + byte) / 16, tap > 0 || byte > 0);
        }
      }
    }
    wgmma_commit();
    wgmma_wait<0>();
    pin(acc);
    reader.release_until(top + smaller(members, span));
  }

  /// Calls `visit(walk, line, number, reader, top)` for this member's share of the lines of a layer's
  /// outputs.
  template <class Layer, class OutputsOf, class Visit>
  INGOT_DEVICE void for_each_line(LineRing<Layer> ring, int member, const OutputsOf& outputs_of,
                                  const Visit& visit) const {
    LineReader<Layer> reader(ring);
    int done = 0;
    int top = 0;
    int line = member;
    ring.has_weights().wait(0);
    for_each_walk([&](const Walk& last_outputs) {
      const Walk walk = outputs_of(last_outputs);
      INGOT_NO_UNROLL
      for (; line < walk.lines; line += members) visit(walk, line, done + line, reader, top + line);
      line -= walk.lines;
      done += walk.lines;
      top += walk.lines + ring.span - 1;
    });
    reader.release_until(top);
  }

  INGOT_DEVICE void run_first(int member) const {
    using Middle = typename Config::Middle;
    const LineRing<Last> ring = middle_ring();
    const auto outputs_of = [&](const Walk& walk) { return walk.template inputs<Last>(problem_.last); };
    for_each_line(
        input_ring(), member, outputs_of,
        [&](const Walk& walk, int line, int number, LineReader<First>& reader, int top) {
          FirstResults results(args_,
                               {args_, [&](int pixel) { return walk.row_of(problem_.first, line, pixel); }},
                               problem_.first.n, first_columns());
          typename FirstResults::Sums acc;
          multiply<FirstWgmma>(acc, reader, top);
          ring.wait_for_room(number);
          const int own = ring.offset_of(number) + (wave_id() % 4 * 16 + lane_id() / 4) * Last::row_bytes;
          results.template keep<Vector<Middle, FirstEpilogue::width>>(
              acc, [&](int r, int column, const auto& part) {
                const u32 offset =
                    swizzled<Last::row_bytes>(own + 8 * r * Last::row_bytes + column * sizeof(Middle));
                store_vector(reinterpret_cast<Middle*>(shared_memory() + offset), part);
              });
          fence_async_proxy();
          sync_wave();
          if (lane_id() == 0) ring.full(number).arrive();
        });
  }

  INGOT_DEVICE void run_last(int member) const {
    const auto outputs_of = [](const Walk& walk) { return walk; };
    for_each_line(middle_ring(), member, outputs_of,
                  [&](const Walk& walk, int line, int, LineReader<Last>& reader, int top) {
                    const auto row_of = [&](int pixel) {
                      return pixel < strip_width ? walk.row_of(problem_.last, line, pixel) : -1;
                    };
                    LastResults results(args_, {args_, row_of}, problem_.last.n, last_columns());
                    typename LastResults::Sums acc;
                    multiply<LastWgmma>(acc, reader, top);
                    results.store(acc);
                  });
  }

  const Arguments& args_;
  const PairProblem problem_;
};
