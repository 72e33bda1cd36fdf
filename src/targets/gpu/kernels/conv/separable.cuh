// A depthwise convolution with the 1 by 1 convolutions around it, as in an inverted residual block: expand,
// depthwise and project. The wide tensors between them exist only in shared memory. Either 1 by 1 may be
// absent. Without the last, the kernel can also sum each channel, for squeeze-and-excite's mean.
//
// A block takes a tile of one image's outputs, and walks through chunks of the wide channels. For each, its
// waves expand the box of inputs that the tile reads, on tensor cores. Then each thread convolves two
// channels of a sub-tile in registers. Then the waves add the chunk to the projection's accumulators. The
// next chunk's weights arrive meanwhile. Pixels of the padding are never expanded: they stay zeros.
//
// Each of the three takes 16-bit floats or bytes. The depthwise convolution adds bytes as floats, which is
// exact and has twice the rate of integers.
//
// Config gives: the types X, Wide and Narrow of the three inputs, and ExpandWeight and ProjectWeight;
// `threads`; `chunk`; `stages` (2 if a block takes several chunks); taps_across, taps_down, stride;
// sub_width, sub_height, subs_across, subs_down; `is_exact` if no tile overhangs; the part of a box that is
// expanded, expanded_width by expanded_height; `line_bytes` of a box; `expand_steps` of K and `project_tiles`
// of N, in MMAs, either of which may be 0; `project_run`; `sums`; and the places of things in shared memory.
#pragma once

#include "kernels/conv/fragments.cuh"
#include "kernels/functions.cuh"

/// Axis 0 is the width.
template <class X>
struct SeparableProblem {
  const X* x;
  const void* expand_weights;
  const void* depthwise_weights;
  const void* project_weights;
  /// Each tile's sums, if an image has several tiles.
  float* partials;
  int x_pitch;
  int inputs[2];
  int outputs[2];
  int pads[2];
  int input_channels;
  int channels;
  int n;
  int chunks_per_block;
  Divisor slices;
  Divisor tiles[2];
  bool backwards;
};

enum class ChannelSums { none, of_tile, of_image };

/// The generated epilogues of the three convolutions, and of a channel's sum. The first two keep their
/// values.
template <class Config, class Expand, class Depthwise, class Project, class Mean>
class Separable {
 public:
  using X = typename Config::X;

  INGOT_DEVICE Separable(const Arguments& args, const SeparableProblem<X>& problem)
      : args_(args), problem_(problem) {
    const int block = problem.backwards ? block_count() - 1 - block_id() : block_id();
    tile_ = problem.slices.divide(block);
    first_chunk_ = (block - tile_ * problem.slices.value) * problem.chunks_per_block;
    const int line = problem.tiles[0].divide(tile_);
    image_ = problem.tiles[1].divide(line);
    x_ = (tile_ - line * problem.tiles[0].value) * tile_width;
    y_ = (line - image_ * problem.tiles[1].value) * tile_height;
  }

  INGOT_DEVICE void run() {
    pdl_launch_dependents();
    const int end =
        smaller(first_chunk_ + problem_.chunks_per_block, (problem_.channels + chunk - 1) / chunk);
    load_weights(first_chunk_);
    if constexpr (expands) {
      clear(Config::box_offset, box_height * Config::line_bytes);
      find_expanded_pixels();
    }
    if constexpr (projects && narrow_bytes % slab::step_bytes != 0)
      clear(Config::narrow_offset, 16 * output_slabs * narrow_pitch);
    pdl_wait();
    if constexpr (expands) {
      load_inputs();
      fetch_expand_columns(first_chunk_);
    } else {
      load_box(first_chunk_);
    }
    finish_loads();

    SumOf<Narrow> projected[slabs_per_wave(output_slabs)][larger(Config::project_tiles, 1)][slab::lane_sums] =
        {};
    INGOT_NO_UNROLL
    for (int number = first_chunk_; number < end; ++number) {
      const int channel = number * chunk + 2 * (thread_id() % pairs);
      const auto columns = Depthwise::columns(args_, channel < problem_.channels ? channel : 0);
      if constexpr (expands) expand(number);
      sync_block();
      if (Config::stages > 1 && number + 1 < end) {
        load_weights(number + 1);
        if constexpr (expands) {
          fetch_expand_columns(number + 1);
        } else {
          load_box(number + 1);
        }
      }
      if (thread_id() < pairs * subs) convolve(number, channel, columns);
      if (!projects && Config::sums == ChannelSums::none && number + 1 == end) return;
      finish_loads();
      if constexpr (projects) project(projected, number);
      if constexpr (Config::sums != ChannelSums::none) add_sums(number);
    }
    if constexpr (projects) store_projected(projected);
  }

 private:
  using Wide = typename Config::Wide;
  using Narrow = typename Config::Narrow;
  using Pair = Vector<Narrow, 2>;
  static constexpr int threads = Config::threads;
  static constexpr int waves = threads / wave_size;
  static constexpr int chunk = Config::chunk;
  static constexpr int pairs = chunk / 2;
  static constexpr int pixel_bytes = chunk * sizeof(Wide);
  static constexpr int narrow_bytes = chunk * sizeof(Narrow);
  static constexpr int vector_channels = 16 / sizeof(X);
  static constexpr int stride = Config::stride;
  static constexpr bool expands = Config::expand_steps > 0;
  static constexpr bool projects = Config::project_tiles > 0;
  static constexpr int subs = Config::subs_across * Config::subs_down;
  static constexpr int tile_width = Config::subs_across * Config::sub_width;
  static constexpr int tile_height = Config::subs_down * Config::sub_height;
  static constexpr int box_width = (tile_width - 1) * stride + Config::taps_across;
  static constexpr int box_height = (tile_height - 1) * stride + Config::taps_down;

  // The tensor cores take slabs of 16 pixels, whose rows lie an odd number of 16 bytes apart for the banks.
  static constexpr int expanded_pixels = Config::expanded_width * Config::expanded_height;
  static constexpr int input_slabs = (expanded_pixels + 15) / 16;
  static constexpr int input_pitch = slab::step_bytes * Config::expand_steps + 16;
  static constexpr int output_slabs = (tile_width * tile_height + 15) / 16;
  static constexpr int project_steps = (narrow_bytes + slab::step_bytes - 1) / slab::step_bytes;
  static constexpr int narrow_pitch = slab::step_bytes * project_steps + 16;
  static constexpr int slabs_per_wave(int slabs) { return (slabs + waves - 1) / waves; }
  static constexpr int expand_run = chunk / slab::row_lanes;
  static constexpr int expand_pieces = expand_run / Expand::width;

  // A chunk's weights.
  static constexpr int fragment_bytes = slab::columns * slab::step_bytes;
  static constexpr int expand_bytes = Config::expand_steps * chunk / slab::columns * fragment_bytes;
  static constexpr int depthwise_bytes = Config::taps_across * Config::taps_down * chunk * 4;
  static constexpr int project_bytes = project_steps * Config::project_tiles * fragment_bytes;

  static INGOT_DEVICE int stage_of(int number) { return Config::stages > 1 ? number & 1 : 0; }
  static INGOT_DEVICE int weights_at(int number) {
    return Config::weights_offset + stage_of(number) * (expand_bytes + depthwise_bytes + project_bytes);
  }
  static INGOT_DEVICE int box_at(int number) {
    return Config::box_offset + (expands ? 0 : stage_of(number) * box_height * Config::line_bytes);
  }
  template <class V>
  static INGOT_DEVICE V* shared(int offset) {
    return reinterpret_cast<V*>(shared_memory() + offset);
  }

  static INGOT_DEVICE void clear(int offset, int bytes) {
    for (int byte = thread_id() * 16; byte < bytes; byte += threads * 16)
      store_vector(shared<u32>(offset + byte), Vector<u32, 4>{});
  }

  static INGOT_DEVICE void finish_loads() {
    commit_copies();
    wait_for_copies<0>();
    sync_block();
  }

  INGOT_DEVICE void load_weights(int number) const {
    const auto load = [&](int offset, const void* all, int bytes) {
      copy_to_shared<threads>(weights_at(number) + offset, static_cast<const char*>(all) + number * bytes,
                              bytes);
    };
    load(0, problem_.expand_weights, expand_bytes);
    load(expand_bytes, problem_.depthwise_weights, depthwise_bytes);
    load(expand_bytes + depthwise_bytes, problem_.project_weights, project_bytes);
  }

  /// The box's first input along an axis, and the first that is expanded. Those lie inside the image.
  INGOT_DEVICE int box_start(int axis) const { return (axis == 0 ? x_ : y_) * stride - problem_.pads[axis]; }
  INGOT_DEVICE int expanded_start(int axis) const {
    const int length = axis == 0 ? Config::expanded_width : Config::expanded_height;
    return larger(0, smaller(box_start(axis), problem_.inputs[axis] - length));
  }
  INGOT_DEVICE bool is_input(u32 x, u32 y) const { return x < problem_.inputs[0] && y < problem_.inputs[1]; }

  INGOT_DEVICE void load_pixel(int offset, int x, int y, int channel, bool has_channel) const {
    const int pixel = (image_ * problem_.inputs[1] + y) * problem_.inputs[0] + x;
    const bool exists = has_channel && is_input(x, y);
    copy_async<16>(shared<char>(offset), problem_.x + (exists ? pixel * problem_.x_pitch + channel : 0),
                   exists);
  }

  INGOT_DEVICE void load_inputs() const {
    constexpr u32 vectors = slab::step_bytes / 16 * Config::expand_steps;
    for (u32 i = thread_id(); i < expanded_pixels * vectors; i += threads) {
      const u32 pixel = i / vectors;
      const int channel = i % vectors * vector_channels;
      load_pixel(Config::inputs_offset + pixel * input_pitch + i % vectors * 16,
                 expanded_start(0) + pixel % Config::expanded_width,
                 expanded_start(1) + pixel / Config::expanded_width, channel,
                 channel < problem_.input_channels);
    }
  }

  INGOT_DEVICE void load_box(int number) const {
    constexpr u32 vectors = chunk / vector_channels;
    for (u32 i = thread_id(); i < box_width * box_height * vectors; i += threads) {
      const u32 line = i / (box_width * vectors);
      const u32 within = i % (box_width * vectors);
      const int channel = number * chunk + within % vectors * vector_channels;
      load_pixel(box_at(number) + line * Config::line_bytes + within * 16, box_start(0) + within / vectors,
                 box_start(1) + line, channel, channel < problem_.channels);
    }
  }

  /// The pixel that is the lane's row `r`, over all the slabs that its wave takes.
  static INGOT_DEVICE u32 pixel_of(int r) {
    return (r / slab::lane_rows * waves + wave_id()) * 16 + slab::row(r % slab::lane_rows);
  }

  /// Where in the box each of the thread's expanded pixels goes, or -1.
  INGOT_DEVICE void find_expanded_pixels() {
    INGOT_UNROLL
    for (int r = 0; r < slab::lane_rows * slabs_per_wave(input_slabs); ++r) {
      const u32 pixel = pixel_of(r);
      const int x = expanded_start(0) + pixel % Config::expanded_width;
      const int y = expanded_start(1) + pixel / Config::expanded_width;
      const u32 across = x - box_start(0);
      const u32 down = y - box_start(1);
      const bool is_kept =
          pixel < expanded_pixels && is_input(x, y) && across < box_width && down < box_height;
      const int run = slab::place() * (pixel_bytes / slab::row_lanes);
      places_[r] = is_kept ? down * Config::line_bytes + across * pixel_bytes + run : -1;
    }
  }

  /// A channel past the end takes the first one's values, and is dropped after the depthwise convolution.
  INGOT_DEVICE int expand_column(int number, int piece) const {
    const int column = number * chunk + slab::place() * expand_run + piece * Expand::width;
    return column < problem_.channels ? column : 0;
  }

  INGOT_DEVICE void fetch_expand_columns(int number) {
    INGOT_UNROLL
    for (int piece = 0; piece < expand_pieces; ++piece)
      expand_columns_[piece] = Expand::columns(args_, expand_column(number, piece));
  }

  /// For `count` slabs from `first`, which are `waves` apart. Any past the `slabs` that exist repeats the
  /// last.
  template <class A, class B, int steps, int slabs, int pitch, int count, int tiles>
  static INGOT_DEVICE void multiply(SumOf<A> (&acc)[count][tiles][slab::lane_sums], int rows, int first,
                                    int weights) {
    INGOT_UNROLL
    for (int step = 0; step < steps; ++step) {
      slab::Rows a[count];
      INGOT_UNROLL
      for (int i = 0; i < count; ++i)
        a[i] = slab::load_rows(
            rows + smaller(first + i * waves, slabs - 1) * 16 * pitch + step * slab::step_bytes, pitch);
      INGOT_UNROLL
      for (int j = 0; j < tiles; ++j) {
        const slab::Weights b = slab::load_weights(weights + (step * tiles + j) * fragment_bytes);
        INGOT_UNROLL
        for (int i = 0; i < count; ++i) slab::multiply<A, B>(acc[i][j], a[i], b);
      }
    }
  }

  /// Two slabs at a time share their weights' fragments.
  template <int first = 0>
  INGOT_DEVICE void expand(int number) const {
    constexpr int count = smaller(2, slabs_per_wave(input_slabs) - first);
    if (first * waves + wave_id() >= input_slabs) return;
    SumOf<X> acc[count][chunk / slab::columns][slab::lane_sums] = {};
    multiply<X, typename Config::ExpandWeight, Config::expand_steps, input_slabs, input_pitch>(
        acc, Config::inputs_offset, first * waves + wave_id(), weights_at(number));
    INGOT_UNROLL
    for (int r = 0; r < slab::lane_rows * count; ++r) {
      const int place = places_[slab::lane_rows * first + r];
      if (place < 0) continue;
      INGOT_UNROLL
      for (int piece = 0; piece < expand_pieces; ++piece) {
        typename Expand::Result results[Expand::width];
        slab::take_results(results, acc[r / slab::lane_rows], r % slab::lane_rows, piece * Expand::width);
        Vector<Wide, Expand::width> kept;
        Expand::store(args_, {}, expand_column(number, piece), expand_columns_[piece], {}, results, &kept);
        store_vector(shared<Wide>(Config::box_offset + place) + piece * Expand::width, kept);
      }
    }
    if constexpr (first + count < slabs_per_wave(input_slabs)) expand<first + count>(number);
  }

  INGOT_DEVICE bool is_output(int x, int y) const {
    return Config::is_exact || (x_ + x < problem_.outputs[0] && y_ + y < problem_.outputs[1]);
  }
  INGOT_DEVICE int output_number(int x, int y) const {
    return (image_ * problem_.outputs[1] + y_ + y) * problem_.outputs[0] + x_ + x;
  }

  static INGOT_DEVICE void load_pair(int offset, float (&values)[2]) {
    const Vector<Wide, 2> pair = load_vector<2>(shared<Wide>(offset));
    if constexpr (sizeof(Wide) == 1) {
      values[0] = fn::byte_to_float(pair[0]);
      values[1] = fn::byte_to_float(pair[1]);
    } else {
      decode_vector(pair, values);
    }
  }

  /// A sum of bytes starts from the float that leaves it in the low bits.
  static constexpr float empty_sum = sizeof(Wide) == 1 ? fn::rounder : 0.0F;
  static INGOT_DEVICE typename Depthwise::Result result_of(float sum) {
    if constexpr (sizeof(Wide) == 1) {
      return bit_cast<int>(sum) - bit_cast<int>(float{empty_sum});
    } else {
      return sum;
    }
  }

  INGOT_DEVICE void convolve(int number, int channel, const typename Depthwise::Columns& columns) const {
    constexpr int width = Config::sub_width;
    constexpr int height = Config::sub_height;
    const int pair = static_cast<u32>(thread_id()) % pairs;
    const u32 sub = static_cast<u32>(thread_id()) / pairs;
    const int left = sub / Config::subs_down * width;
    const int top = sub % Config::subs_down * height;
    const int corner = box_at(number) + stride * (top * Config::line_bytes + left * pixel_bytes) +
                       pixel_bytes / pairs * pair;
    const float* taps = shared<float>(weights_at(number) + expand_bytes) + 2 * pair;

    float acc[height][width][2];
    INGOT_UNROLL
    for (int i = 0; i < 2 * height * width; ++i) acc[i / 2 / width][i / 2 % width][i % 2] = empty_sum;
    Vector<float, 2> weights[Config::taps_down][Config::taps_across];
    INGOT_UNROLL
    for (int line = 0; line < (height - 1) * stride + Config::taps_down; ++line) {
      INGOT_UNROLL
      for (int k = 0; k < Config::taps_across; ++k) {
        if (line < Config::taps_down)
          weights[line][k] = load_vector<2>(taps + (line * Config::taps_across + k) * chunk);
      }
      INGOT_UNROLL
      for (int place = 0; place < (width - 1) * stride + Config::taps_across; ++place) {
        float inputs[2];
        load_pair(corner + line * Config::line_bytes + place * pixel_bytes, inputs);
        INGOT_UNROLL
        for (int output = 0; output < height * width; ++output) {
          const int down = line - output / width * stride;
          const int across = place - output % width * stride;
          if (down < 0 || down >= Config::taps_down || across < 0 || across >= Config::taps_across) continue;
          float (&sums)[2] = acc[output / width][output % width];
          sums[0] = fmaf(inputs[0], weights[down][across][0], sums[0]);
          sums[1] = fmaf(inputs[1], weights[down][across][1], sums[1]);
        }
      }
    }

    float totals[2] = {};
    const auto keep = [&](int x, int y, const Pair& kept) {
      if constexpr (projects)
        store_vector(shared<Narrow>(Config::narrow_offset + (y * tile_width + x) * narrow_pitch) + 2 * pair,
                     kept);
    };
    if (channel >= problem_.channels) {
      INGOT_UNROLL
      for (int output = 0; output < height * width; ++output)
        keep(left + output % width, top + output / width, Pair{});
      return;
    }
    INGOT_UNROLL
    for (int output = 0; output < height * width; ++output) {
      const int x = left + output % width;
      const int y = top + output / width;
      if (!is_output(x, y)) continue;
      const auto row = Depthwise::row(args_, 0, output_number(x, y));
      const auto inputs = Depthwise::inputs(args_, row, channel);
      const float* sums = acc[output / width][output % width];
      const typename Depthwise::Result results[2] = {result_of(sums[0]), result_of(sums[1])};
      if constexpr (projects || Config::sums != ChannelSums::none) {
        Pair kept;
        Depthwise::store(args_, row, channel, columns, inputs, results, &kept);
        keep(x, y, kept);
        Value<Narrow> values[2];
        decode_vector(kept, values);
        totals[0] += values[0];
        totals[1] += values[1];
      } else {
        Depthwise::store(args_, row, channel, columns, inputs, results);
      }
    }
    if constexpr (Config::sums != ChannelSums::none)
      store_vector(shared<float>(Config::narrow_offset) + 2 * thread_id(), encode_vector<float, 2>(totals));
  }

  INGOT_DEVICE void add_sums(int number) const {
    const int channel = number * chunk + thread_id();
    if (thread_id() >= chunk || channel >= problem_.channels) return;
    float total = 0;
    INGOT_UNROLL
    for (int sub = 0; sub < subs; ++sub)
      total += shared<float>(Config::narrow_offset)[sub * chunk + thread_id()];
    if constexpr (Config::sums == ChannelSums::of_tile) {
      problem_.partials[tile_ * problem_.channels + channel] = total;
    } else {
      const auto row = Mean::row(args_, 0, image_);
      Mean::store(args_, row, channel, Mean::columns(args_, channel), Mean::inputs(args_, row, channel),
                  &total);
    }
  }

  /// Rows of outputs that do not exist hold anything, which reaches only their own results.
  template <class Accumulators>
  INGOT_DEVICE void project(Accumulators& acc, int number) const {
    if (wave_id() >= output_slabs) return;
    multiply<Narrow, typename Config::ProjectWeight, project_steps, output_slabs, narrow_pitch>(
        acc, Config::narrow_offset, wave_id(), weights_at(number) + expand_bytes + depthwise_bytes);
  }

  template <class Accumulators>
  INGOT_DEVICE void store_projected(const Accumulators& acc) const {
    constexpr int run = Config::project_run;
    constexpr int pieces = run / Project::width;
    constexpr int count = Config::project_tiles * slab::lane_columns / run * pieces;
    const auto column_of = [](int i) {
      return (i / pieces * slab::row_lanes + slab::place()) * run + i % pieces * Project::width;
    };
    const auto column_to_read = [&](int i) { return column_of(i) < problem_.n ? column_of(i) : 0; };
    typename Project::Columns columns[count];
    INGOT_UNROLL
    for (int i = 0; i < count; ++i) columns[i] = Project::columns(args_, column_to_read(i));

    // A load cannot pass a store, so all come first. An output that does not exist reads the tile's first.
    constexpr int rows = slab::lane_rows * slabs_per_wave(output_slabs);
    bool exists[rows];
    typename Project::Row starts[rows];
    typename Project::Inputs inputs[rows][count];
    INGOT_UNROLL
    for (int r = 0; r < rows; ++r) {
      const u32 pixel = pixel_of(r);
      const int x = pixel % tile_width;
      const int y = pixel / tile_width;
      exists[r] = y < tile_height && is_output(x, y);
      starts[r] = Project::row(args_, 0, exists[r] ? output_number(x, y) : output_number(0, 0));
      INGOT_UNROLL
      for (int i = 0; i < count; ++i) inputs[r][i] = Project::inputs(args_, starts[r], column_to_read(i));
    }
    INGOT_UNROLL
    for (int r = 0; r < rows; ++r) {
      INGOT_UNROLL
      for (int i = 0; i < count; ++i) {
        typename Project::Result results[Project::width];
        slab::take_results(results, acc[r / slab::lane_rows] + i / pieces * run / slab::lane_columns,
                           r % slab::lane_rows, i % pieces * Project::width);
        if (exists[r] && column_of(i) < problem_.n)
          Project::store(args_, starts[r], column_of(i), columns[i], inputs[r][i], results);
      }
    }
  }

  const Arguments& args_;
  const SeparableProblem<X> problem_;
  int tile_;
  int image_;
  /// The tile's first output.
  int x_;
  int y_;
  int first_chunk_;
  int places_[slab::lane_rows * slabs_per_wave(input_slabs)];
  typename Expand::Columns expand_columns_[expand_pieces];
};
