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
  /// For `normalize_rows`.
  float epsilon = 0;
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

/// A panel of weights that are narrower than float32, from its first row on.
struct NarrowPanel {
  /// Rows of 16-bit floats, or rows with a 32-bit word of codes for each column, the lowest bits first.
  const void* weights = nullptr;
  /// For codes: a row for each group, of float32, float16 or bfloat16. Without `zeros`, all have `zero`.
  const void* scales = nullptr;
  const void* zeros = nullptr;
  DType scale_type = DType::f32;
  float zero = 0;
  std::int64_t group_k = 0;
};

/// out[M, the panel's width] = a[M, K] by the panel's rows from `first` on. Unless that is 0, it adds to
/// `out`.
struct SliceCall {
  const void* a = nullptr;
  std::int64_t a_stride = 0;
  float* out = nullptr;
  std::int64_t out_stride = 0;
  std::int64_t m = 0;
  std::int64_t first = 0;
  std::int64_t k = 0;
};
using SliceRoutine = void (*)(const NarrowPanel& panel, const SliceCall& call);

constexpr int few_rows = 4;

struct NarrowRoutines {
  /// Writes some rows as a panel of float32.
  void (*expand)(const NarrowPanel& panel, std::int64_t first, std::int64_t length, float* out) = nullptr;
  /// For at most `few_rows` of float32.
  SliceRoutine multiply = nullptr;
};

/// Activations as `values` times `scale`.
struct RoundedBlock {
  static constexpr int size = 32;
  /// For codes of 4 bits, each eight have their even ones first, to meet the low halves of a word's bytes.
  std::int8_t values[size];
  float scale;
  /// In the last block that meets a group of weights, the sum of all the activations that do. Otherwise 0.
  float group_sum;
};

/// A product of M rows of float32 with some keys or values, each a whole number of vectors wide.
struct CacheCall {
  static constexpr int lookahead = 32;
  const float* a = nullptr;
  std::int64_t a_stride = 0;
  float* out = nullptr;
  std::int64_t out_stride = 0;
  std::int64_t m = 0;
  /// The addresses of the keys or values, and then `lookahead` more to prefetch.
  const void* const* rows = nullptr;
  std::int64_t count = 0;
  std::int64_t width = 0;
};

struct CacheRoutines {
  /// out[M, count] = a[M, width] by the transposed keys. It may write on to the end of a vector.
  void (*score)(const CacheCall& call) = nullptr;
  /// out[M, width] += a[M, count] by the values.
  void (*accumulate)(const CacheCall& call) = nullptr;
};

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

/// One step of one sequence of an op::Recurrent, for a whole number of vectors of its hidden units.
struct CellCall {
  /// Each gate's input, and its product with the state. Strides are between gates.
  const float* x = nullptr;
  std::int64_t x_stride = 0;
  const float* sums = nullptr;
  std::int64_t sums_stride = 0;
  const float* hidden = nullptr;
  float* next = nullptr;
  /// An LSTM's cell state, which is updated, or a GRU's bias.
  float* other = nullptr;
  std::int64_t units = 0;
};
using CellRoutine = void (*)(const CellCall& call);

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
  /// The same for round(in[0] / in[1]) + in[2], where each row has one divisor and one zero point.
  Map quantize_by_dividing;
  /// From bytes to float32: (in[0] - zero) * scale.
  Map dequantize;
  void (*requantize)(const RequantizeCall& call);
  /// For whole rows of in[0], which must not repeat and have at least `lanes` elements. The second gives
  /// (in[0] - mean) / sqrt(variance + epsilon) * in[1] + in[2].
  Map softmax_rows;
  Map normalize_rows;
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
  /// For a 16-bit float type, or a WeightEncoding's `code`.
  NarrowRoutines (*narrow)(DType type);
  /// For any number of rows of RoundedBlocks, whose stride is in bytes, and panels of `strip_width` columns.
  /// Slices and groups are whole blocks. Null if the code has no such routine.
  SliceRoutine (*multiply_rounded)(DType code);
  int strip_width;
  void (*round_row)(const float* x, std::int64_t blocks, std::int64_t blocks_per_group, bool for_nibbles,
                    RoundedBlock* out);
  /// Both are null unless the cache's type is float32, float16 or bfloat16.
  CacheRoutines (*cache)(DType type);
  /// For a convolution whose groups have this many inputs and outputs. Both give null if they have no
  /// routine.
  WindowRoutine (*weigh_taps)(std::int64_t group);
  WindowRoutine (*pool_taps)(Combine combine);
  WinogradTransforms winograd[2];
  CellRoutine lstm_cell;
  CellRoutine gru_cell;
  CellRoutine tanh_cell;
  CellRoutine relu_cell;
};

extern const Routines baseline_routines;
extern const Routines avx2_routines;
extern const Routines avx2_vnni_routines;
extern const Routines avx512_routines;
extern const Routines avx512_vnni_routines;

/// The best of those that this processor can run.
const Routines& fastest_routines();

}  // namespace ingot::cpu
