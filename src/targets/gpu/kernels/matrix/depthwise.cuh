// Depthwise convolution: every output channel reads one input channel. As a GEMM its N would be too small for
// tensor cores, so this is a direct convolution in registers. A thread takes `width` adjacent channels of
// `run` outputs that are adjacent on the last axis, and reads each input that they share once.
//
// Config gives Index, the types X and W, `rank`, `transposed`, `threads`, `width` and `run`; `x_width` and
// `w_width`, each `width` or 1; and the last axis's `taps`, `stride` and `dilation` if its taps are unrolled,
// or else a `run` and `taps` of 1.
#pragma once

#include "kernels/matrix/conv_window.cuh"
#include "kernels/matrix/mma_simt.cuh"

template <class Config>
struct Depthwise {
  using Index = typename Config::Index;

  const typename Config::X* x;
  const typename Config::W* w;
  Index w_channel_stride;
  Index w_tap_stride;
  Index taps;
  /// Output channels for each input channel.
  DivisorOf<Index> multiplier;
  /// Threads: in all, for one pixel's channels, and runs for a line of the last axis.
  Index count;
  DivisorOf<Index> channel_vectors;
  DivisorOf<Index> runs;
  ConvWindow<Index, Config::rank, Config::transposed> window;
};

/// `width` channels, as one vector or one by one from `offset_of(channel)`.
template <int width, int load_width, class Accumulator, class T, class Offset>
INGOT_DEVICE void load_channels(Accumulator (&channels)[width], const T* data, bool valid, Offset offset_of) {
  INGOT_UNROLL
  for (int first = 0; first < width; first += load_width) {
    Vector<T, load_width> vector{};
    if (valid) vector = load_vector<load_width>(data + offset_of(first));
    Value<T> values[load_width];
    decode_vector(vector, values);
    INGOT_UNROLL
    for (int i = 0; i < load_width; ++i) channels[first + i] = static_cast<Accumulator>(values[i]);
  }
}

template <class Config, class Epilogue>
INGOT_DEVICE void depthwise(const Arguments& args, const Depthwise<Config>& conv) {
  using Index = typename Config::Index;
  using Accumulator = AccumulatorOf<typename Config::X>;
  constexpr int width = Config::width;
  constexpr int run = Config::run;
  constexpr bool unrolled = run > 1 || Config::taps > 1;
  constexpr int span = (run - 1) * Config::stride + (Config::taps - 1) * Config::dilation + 1;
  const ConvAxis<Index>& last = conv.window.axes[Config::rank - 1];

  pdl_launch_dependents();
  const Index number = static_cast<Index>(block_id()) * Config::threads + thread_id();
  const Index run_number = conv.channel_vectors.divide(number);
  const Index channel = (number - run_number * conv.channel_vectors.value) * width;
  const Index line = conv.runs.divide(run_number);
  const Index first_output = (run_number - line * conv.runs.value) * run;
  const Index first_pixel = line * last.outputs.value + first_output;
  pdl_wait();
  if (number >= conv.count) return;
  const auto pixel = conv.window.pixel(first_pixel);

  Accumulator acc[run][width] = {};
  INGOT_NO_UNROLL
  for (Index tap = 0; tap < conv.taps; tap += Config::taps) {
    Index offset;
    if (!conv.window.template locate<Config::rank - unrolled>(pixel, conv.window.tap(tap), offset)) continue;
    Accumulator weights[Config::taps][width];
    INGOT_UNROLL
    for (int k = 0; k < Config::taps; ++k) {
      load_channels<width, Config::w_width>(weights[k], conv.w, true, [&](int i) {
        return (tap + k) * conv.w_tap_stride + (channel + i) * conv.w_channel_stride;
      });
    }
    INGOT_UNROLL
    for (int position = 0; position < span; ++position) {
      const Index input = pixel.coordinates[Config::rank - 1] + position;
      Accumulator inputs[width];
      load_channels<width, Config::x_width>(
          inputs, conv.x, !unrolled || (input >= 0 && input < last.inputs), [&](int i) {
            return offset + position * last.pitch +
                   (Config::x_width > 1 ? channel : conv.multiplier.divide(channel + i));
          });
      INGOT_UNROLL
      for (int output = 0; output < run; ++output) {
        const int reach = position - output * Config::stride;
        if (reach < 0 || reach % Config::dilation != 0 || reach / Config::dilation >= Config::taps) continue;
        INGOT_UNROLL
        for (int i = 0; i < width; ++i) {
          acc[output][i] = multiply_add(inputs[i], weights[reach / Config::dilation][i], acc[output][i]);
        }
      }
    }
  }

  static_assert(Epilogue::width == width);
  const auto columns = Epilogue::columns(args, channel);
  INGOT_UNROLL
  for (int output = 0; output < run; ++output) {
    if (first_output + output >= last.outputs.value) break;
    typename Epilogue::Result results[width];
    INGOT_UNROLL
    for (int i = 0; i < width; ++i) results[i] = static_cast<typename Epilogue::Result>(acc[output][i]);
    const auto row = Epilogue::row(args, 0, first_pixel + output);
    Epilogue::store(args, row, channel, columns, Epilogue::inputs(args, row, channel), results);
  }
}
