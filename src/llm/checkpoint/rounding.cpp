// Each output's weights are rounded apart from the others', so a matrix, or all of a layer's experts, is a
// list of rows that can be worked on in pieces.
#include "llm/checkpoint/rounding.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <vector>

#include "base/check.h"
#include "base/elements.h"
#include "base/parallel.h"
#include "quant/encoding.h"

namespace ingot::llm {
namespace {

Tensor as_rows(const Tensor& tensor) {
  return tensor.reshaped({tensor.elements() / tensor.shape().back(), tensor.shape().back()});
}

/// With a row of this width for each of the matrix's.
Tensor rows_like(const Matrix& matrix, DType type, std::int64_t width) {
  Extents shape = matrix.values.shape();
  shape.back() = width;
  return Tensor::empty(type, shape);
}

float largest_magnitude(std::span<const float> row) {
  // As integers, magnitudes keep their order, and NaN is above them all.
  std::int32_t largest = 0;
  for (const float x : row) largest = std::max(largest, std::bit_cast<std::int32_t>(x) & 0x7fffffff);
  if (!std::isfinite(std::bit_cast<float>(largest))) fail<ModelError>("its weights are not finite");
  return std::bit_cast<float>(largest);
}

std::uint8_t fp8_code(float value) {
  constexpr std::int32_t bias_difference = (127 - 7) << 3;
  const float magnitude = std::abs(quant::nearest_fp8(value));
  const std::int32_t code = magnitude < 0x1p-6F
                                ? static_cast<std::int32_t>(magnitude * 0x1p9F)
                                : (std::bit_cast<std::int32_t>(magnitude) >> 20) - bias_difference;
  return static_cast<std::uint8_t>(code | (value < 0 ? 0x80 : 0));
}

/// fp8 has range to spare, so any scale in the octave above the least will do. Each lays the levels
/// differently among the weights, and this finds the best of a few.
float best_fp8_scale(std::span<const float> row, float least) {
  constexpr int tries = 8;
  float best = least;
  float least_error = 0;
  for (int i = 0; i < tries; ++i) {
    const float scale = least * std::exp2(static_cast<float>(i) / tries);
    const float reciprocal = 1 / scale;
    float error = 0;
#pragma omp simd reduction(+ : error)
    for (std::size_t j = 0; j < row.size(); ++j) {
      const float miss = quant::nearest_fp8(row[j] * reciprocal) - row[j] * reciprocal;
      error += miss * miss;
    }
    error *= (scale / least) * (scale / least);
    if (i > 0 && error >= least_error) continue;
    best = scale;
    least_error = error;
  }
  return best;
}

/// The largest that leaves no short group, which other libraries could not read.
std::int64_t group_size_for(std::int64_t inputs) {
  for (const std::int64_t size : {128, 64}) {
    if (inputs % size == 0) return size;
  }
  return 32;
}

}  // namespace

Matrix rounded_to_eight_bits(const Matrix& floats, DType code) {
  const std::int64_t inputs = floats.inputs;
  const Matrix result = {.inputs = inputs,
                         .values = rows_like(floats, DType::u8, inputs),
                         .scales = rows_like(floats, DType::f32, 1),
                         .code = code,
                         .group_inputs = inputs};
  const DType type = floats.values.dtype();
  const auto top = static_cast<float>(largest_value(code));
  parallel_for(result.scales.elements(), 16, [&](std::int64_t begin, std::int64_t end) {
    std::vector<float> room(inputs);
    const std::span<float> row = room;
    for (std::int64_t i = begin; i < end; ++i) {
      convert_elements(type, floats.values.data_as<char>() + i * inputs * size_of(type), DType::f32,
                       row.data(), inputs);
      const float step = largest_magnitude(row) / top;
      const float least = std::isnormal(step) ? step : 1;
      const float scale = code == DType::i8 ? least : best_fp8_scale(row, least);
      result.scales.data_as<float>()[i] = scale;
      std::uint8_t* codes = result.values.data_as<std::uint8_t>() + i * inputs;
      if (code == DType::i8) {
        std::ranges::transform(row, codes, [scale](float x) {
          return static_cast<std::uint8_t>(static_cast<int>(quant::nearest_integer(x / scale)));
        });
      } else {
        std::ranges::transform(row, codes, [scale](float x) { return fp8_code(x / scale); });
      }
    }
  });
  return result;
}

Matrix rounded_to_four_bits(const Matrix& floats, const Feedback* feedback) {
  const std::int64_t group = group_size_for(floats.inputs);
  const std::int64_t groups = divide_up(floats.inputs, group);
  const DType type = floats.values.dtype();
  const Matrix result = {.inputs = floats.inputs,
                         .values = rows_like(floats, DType::u8, groups * group / 2),
                         .scales = rows_like(floats, type, groups),
                         .zeros = rows_like(floats, type, groups),
                         .code = DType::u4,
                         .group_inputs = group};
  const Tensor rows = as_rows(floats.values);
  // Plain rounding gives each thread pieces that fit its cache. Feedback is parallel within a large piece.
  const std::int64_t piece = feedback != nullptr ? 8192 : 64;
  const auto round = [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t first = begin * piece; first < end * piece; first += piece) {
      const std::int64_t count = std::min(piece, rows.shape()[0] - first);
      quant::FourBitGrid grid({rows_of(rows, first, count)}, group,
                              feedback != nullptr ? feedback->importance : std::span<const float>());
      feedback != nullptr ? feedback->round(grid) : grid.round_to_nearest();
      const quant::FourBitWeights packed = grid.pack();
      copy(packed.codes.reshaped({count, groups * group / 2}), rows_of(as_rows(result.values), first, count));
      copy(packed.scales, rows_of(as_rows(result.scales), first, count));
      copy(unpacked_rows(packed.zeros, 4, groups).cast(type), rows_of(as_rows(result.zeros), first, count));
    }
  };
  const std::int64_t pieces = divide_up(rows.shape()[0], piece);
  parallel_for(pieces, feedback != nullptr ? pieces : 1, round);
  return result;
}

}  // namespace ingot::llm
