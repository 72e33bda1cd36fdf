#pragma once

#include <cstdint>

#include "ingot/dtype.h"
#include "ir/functions.h"

namespace ingot::cpu {

/// Rows of adjacent elements, `stride` elements apart.
struct Block {
  void* data = nullptr;
  std::int64_t stride = 0;
  /// If set, each row is one element, repeated.
  bool repeats = false;
};

/// How 8-bit integers stand for floats.
struct ByteEncoding {
  float scale = 1;
  float zero = 0;
  bool is_signed = false;
};

/// out = f(in...), one row after another. With two or more operands, `out` may be the first of them.
struct MapCall {
  Block in[3];
  Block out;
  std::int64_t rows = 1;
  std::int64_t columns = 1;
  /// For `quantize` and `dequantize`.
  ByteEncoding encoding;
};
using Map = void (*)(const MapCall& call);

/// Between runs of elements that do not overlap.
using Conversion = void (*)(const void* source, void* destination, std::int64_t count);

/// out = quantize(sums * scales + biases + dequantize(residual)), with a scale and a bias for each column.
struct RequantizeCall {
  Block sums;
  const float* scales = nullptr;
  const float* biases = nullptr;
  /// Optional.
  Block residual;
  ByteEncoding residual_encoding;
  Block out;
  ByteEncoding out_encoding;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
};

/// The GEMM microkernel: out[M, N] = clamp(a[M, K] b[K, N] + initial + addend). Strides are between rows.
/// N is a multiple of the lanes, and at most a panel's width.
struct MultiplyCall {
  const void* a = nullptr;
  std::int64_t a_stride = 0;
  /// A panel: its rows are `panel_width` apart.
  const void* b = nullptr;
  void* out = nullptr;
  std::int64_t out_stride = 0;
  std::int64_t m = 0;
  std::int64_t n = 0;
  std::int64_t k = 0;
  /// Optional, and may be `out`.
  const void* initial = nullptr;
  std::int64_t initial_stride = 0;
  /// Both are optional, and for float32 alone. `bounds` is the lowest value and the highest.
  const void* addend = nullptr;
  std::int64_t addend_stride = 0;
  const float* bounds = nullptr;
  /// Memory that the next call will read as its `b`, to prefetch.
  const void* upcoming = nullptr;
};
using Multiply = void (*)(const MultiplyCall& call);

/// Turns `rows` rows of a panel's bytes into a row of (code - zero) * scale for each code in a byte, lowest
/// first.
using Expansion = void (*)(const std::uint8_t* codes, std::int64_t rows, const float* scales,
                           const float* zeros, float* out);

/// The pixels that one tap of a window reads, and its weights, which a pool does not read.
struct Tap {
  const float* pixels;
  const float* weights;
};

/// out[pixel, channel] = a fold over the taps, for at least a vector's channels.
struct WindowCall {
  const Tap* taps = nullptr;
  std::int64_t tap_count = 0;
  std::int64_t pixel_stride = 0;
  float* out = nullptr;
  std::int64_t out_stride = 0;
  std::int64_t pixels = 0;
  std::int64_t channels = 0;
  /// For groups of n channels, a tap has n rows of weights, this far apart. Element i of row j is what input
  /// channel i adds to output channel i ^ j.
  std::int64_t weights_stride = 0;
};
using WindowRoutine = void (*)(const WindowCall& call);

/// Winograd's transforms for 3 x 3 windows and square tiles of results, for at least a vector's channels. A
/// tile of side n is computed from (n + 2)^2 pixels, through as many products, which lie `stride` elements
/// apart.
/// A tile's largest pixel leaves a rounding error of about 2e-7 of itself in all its results. So it may be
/// this many times the largest in any of its windows.
constexpr float winograd_range = 256;

struct WinogradTransforms {
  /// The finite points that the polynomials are evaluated at are 0, +-points[0] and, for side 4, +-points[1].
  int side;
  float points[2];
  /// A pixel's size is taken with each channel times its gain. Returns true only if the tile's norm is under
  /// `winograd_range` times that of each window.
  bool (*from_pixels)(const float* const* pixels, const float* gains, std::int64_t channels, float* factors,
                      std::int64_t stride);
  /// Each pixel's largest magnitude.
  void (*measure)(const float* const* pixels, const float* gains, std::int64_t channels, float* sizes);
  /// Returns true only if every result is finite.
  bool (*to_pixels)(const float* products, std::int64_t stride, std::int64_t channels, float* pixels,
                    std::int64_t line_stride, std::int64_t pixel_stride);
};

/// The routines that are compiled for each instruction set.
struct Routines {
  const char* name;
  /// float32 elements in a vector.
  int lanes;
  /// The N and M of the microkernel's tile, whose accumulators fit in registers.
  int panel_width;
  int panel_rows;

  /// For float32 operands; null if `fn` has no vector form. Booleans are int32.
  Map (*map)(Fn fn);
  /// For int32 operands; null if `fn` has no vector form.
  Map (*integer_map)(Fn fn);
  /// For int64 operands; null if `fn` has no vector form.
  Map (*long_map)(Fn fn);
  /// Null if these types have no vector form.
  Conversion (*conversion)(DType from, DType to);
  /// out[row, column] = in[0][column, row], for 32-bit elements.
  Map transpose_words;
  /// out[row, column] = in[0][row, in[1][column]], for 32-bit elements and int64 indices.
  Map gather_words;
  /// in[0] + in[1] * in[2].
  Map multiply_add;
  /// in[0] * in[1] + in[2] in float32, where in[0] is int32.
  Map scale_sums;
  /// From float32 to bytes: round(in[0] * scale) + zero, saturating.
  Map quantize;
  /// From bytes to float32: (in[0] - zero) * scale.
  Map dequantize;
  void (*requantize)(const RequantizeCall& call);
  /// Both take at least one element.
  float (*reduce)(Combine combine, const float* x, std::int64_t count);
  std::int64_t (*reduce_longs)(Combine combine, const std::int64_t* x, std::int64_t count);
  /// Replaces x with exp(x - largest) and returns the sum. `count` is a multiple of the lanes.
  float (*exponentiate)(float* x, std::int64_t count, float largest);

  Multiply multiply_floats;
  /// With half of the lanes, and panels half as wide.
  Multiply multiply_doubles;
  /// int16 operands and int32 accumulators. K is even, and b's rows are interleaved in pairs.
  Multiply multiply_pairs;
  /// uint8 or int8 by int8, with int32 accumulators, or null without VNNI. K and `a_stride` are multiples of
  /// four, and b's rows are interleaved in fours.
  Multiply multiply_quads;
  Multiply multiply_signed_quads;
  /// For a WeightEncoding's `code`.
  Expansion (*expansion)(DType code);
  /// For a convolution whose groups have this many inputs and outputs. Both give null if they have no
  /// routine.
  WindowRoutine (*weigh_taps)(std::int64_t group);
  WindowRoutine (*pool_taps)(Combine combine);
  WinogradTransforms winograd[2];
};

extern const Routines baseline_routines;
extern const Routines avx2_routines;
extern const Routines avx512_routines;
extern const Routines avx512_vnni_routines;

/// The best of those that this processor can run.
const Routines& fastest_routines();

}  // namespace ingot::cpu
