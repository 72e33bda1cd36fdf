// Softmax and normalisation of whole rows, in fewer passes than their instructions would take. Sums are taken
// as `reduce` takes them. Each row has at least a vector's elements.
#pragma once

#include <cstdint>

#include "targets/cpu/simd/maps.h"

namespace ingot::cpu {
namespace {

constexpr auto plus = [](auto a, auto b) { return a + b; };

/// A sum across lanes has a long latency, so each pass takes this many rows before the next begins.
constexpr std::int64_t rows_at_once = 8;

void softmax_rows(const MapCall& call) {
  const std::int64_t columns = call.columns;
  for (std::int64_t first = 0; first < call.rows; first += rows_at_once) {
    const std::int64_t rows = smaller(rows_at_once, call.rows - first);
    float numbers[rows_at_once];
    // A NaN may be passed over here, since it spoils the sum anyway.
    for (std::int64_t i = 0; i < rows; ++i) {
      numbers[i] = fold(row_of(call.in[0], first + i), columns, -infinity,
                        [](auto a, auto b) { return a > b ? a : b; });
    }
    for (std::int64_t i = 0; i < rows; ++i) {
      const float* in = row_of(call.in[0], first + i);
      const float* upcoming = in + rows * larger(call.in[0].stride, columns);
      float* out = row_of(call.out, first + i);
      for_each_vector(columns, [&, largest = numbers[i]](std::int64_t column) {
        __builtin_prefetch(upcoming + column, 0, 2);
        store(out + column, exp(load(in + column) - largest));
      });
    }
    for (std::int64_t i = 0; i < rows; ++i)
      numbers[i] = 1 / fold(row_of(call.out, first + i), columns, 0, plus);
    for (std::int64_t i = 0; i < rows; ++i) {
      float* out = row_of(call.out, first + i);
      const float factor = numbers[i];
      const Floats last = load(out + columns - lanes) * factor;
      for (std::int64_t j = 0; j + lanes < columns; j += lanes) store(out + j, load(out + j) * factor);
      store(out + columns - lanes, last);
    }
  }
}

void normalize_rows(const MapCall& call) {
  const std::int64_t columns = call.columns;
  const auto count = static_cast<float>(columns);
  for (std::int64_t first = 0; first < call.rows; first += rows_at_once) {
    const std::int64_t rows = smaller(rows_at_once, call.rows - first);
    float means[rows_at_once];
    float factors[rows_at_once];
    for (std::int64_t i = 0; i < rows; ++i)
      means[i] = fold(row_of(call.in[0], first + i), columns, 0, plus) / count;
    for (std::int64_t i = 0; i < rows; ++i) {
      const auto square = [mean = means[i]](auto x) { return (x - mean) * (x - mean); };
      const float variance = fold(row_of(call.in[0], first + i), columns, 0, plus, square) / count;
      factors[i] = 1 / __builtin_sqrtf(variance + call.epsilon);
    }
    for (std::int64_t i = 0; i < rows; ++i) {
      Floats copies[2];
      const RowReader gains(call.in[1], first + i, copies[0]);
      const RowReader biases(call.in[2], first + i, copies[1]);
      const float* in = row_of(call.in[0], first + i);
      float* out = row_of(call.out, first + i);
      for_each_vector(columns, [&, mean = means[i], factor = factors[i]](std::int64_t column) {
        const Floats standard = (load(in + column) - mean) * factor;
        store(out + column, standard * gains.at<Floats>(column) + biases.at<Floats>(column));
      });
    }
  }
}

}  // namespace
}  // namespace ingot::cpu
