#pragma once

#include <algorithm>
#include <cmath>
#include <limits>

#include "base/check.h"
#include "targets/cpu/loops/maps.h"
#include "targets/cpu/matrix/gemm.h"

namespace ingot::cpu {

// A block's scores take a quarter of a 512 KiB cache.
constexpr std::int64_t most_queries = 132;
constexpr std::int64_t most_keys = 256;

/// Takes a block of queries through blocks of keys. It keeps each query's largest score so far, and its row
/// sum and accumulators relative to that, rescaling them when it rises. `T` is float or double. It works in
/// the thread's own memory.
template <class T>
class OnlineSoftmax {
 public:
  static constexpr T infinity = std::numeric_limits<T>::infinity();

  OnlineSoftmax(std::int64_t head_dim, std::int64_t value_dim, const Arithmetic& arithmetic,
                const Routines& routines)
      : head_dim_(head_dim),
        value_dim_(value_dim),
        arithmetic_(arithmetic),
        routines_(routines),
        scale_(find_map(routines, Fn::mul, arithmetic.accumulator)) {
    const auto room = [&](Purpose purpose, std::int64_t rows, std::int64_t columns) {
      const std::int64_t stride = round_up(columns, arithmetic.panel_width) + 16;
      return Matrix{arithmetic.accumulator, working_memory(purpose, rows * stride * sizeof(T)), stride};
    };
    queries_ = room(Purpose::rows, most_queries, head_dim);
    scores_ = room(Purpose::scores, most_queries, most_keys);
    accumulators_ = room(Purpose::accumulators, most_queries, value_dim);
    panel_ = room(Purpose::panel, std::max(head_dim, most_keys), 1).data;
  }

  /// To be filled before `begin`.
  const Matrix& queries() const { return queries_; }

  void begin(std::int64_t rows, double factor) {
    rows_ = rows;
    for (std::int64_t i = 0; i < rows; ++i) {
      scale(queries_, i, head_dim_, static_cast<T>(factor));
      std::fill_n(row(accumulators_, i), accumulators_.row_stride, T{0});
      row_max_[i] = -infinity;
      row_sum_[i] = 0;
    }
  }

  /// For each block of keys: `score`, then `weigh` for each row, then `accumulate`.
  void score(const Matrix& keys, std::int64_t count) const {
    multiply(queries_, rows_, keys.transposed(), head_dim_, count, scores_, false);
  }
  /// Their forms for float32 and a cache's rows, which are listed as a CacheCall has them.
  void score(const CacheRoutines& cache, const void* const* keys, std::int64_t count) const {
    cache.score(cache_call(queries_, scores_, keys, count, head_dim_));
  }
  void accumulate(const CacheRoutines& cache, const void* const* values, std::int64_t count) const {
    cache.accumulate(cache_call(scores_, accumulators_, values, count, value_dim_));
  }

  /// Turns each of a query's scores s into limit * tanh(s / limit).
  void cap(std::int64_t i, std::int64_t count, T limit) const {
    const Block values{row(scores_, i)};
    scale(scores_, i, count, 1 / limit);
    // In whole vectors, since a last one that overlaps would read its own results.
    const Map tanh = find_map(routines_, Fn::tanh, arithmetic_.accumulator);
    tanh({.in = {values}, .out = values, .columns = round_up(count, routines_.lanes)});
    scale(scores_, i, count, limit);
  }
  T* scores(std::int64_t i) const { return row(scores_, i); }

  /// Turns the first `seen` of a query's `count` scores into weights, and the others into zeros.
  void weigh(std::int64_t i, std::int64_t seen, std::int64_t count) {
    T* scores = row(scores_, i);
    const std::int64_t padded = round_up(count, arithmetic_.lanes);
    std::fill(scores + seen, scores + padded, -infinity);
    // A NaN score may be passed over here, since it spoils the total anyway.
    const T largest = std::max(row_max_[i], largest_of(scores, padded));
    const T shift = largest == -infinity ? 0 : largest;
    if (largest > row_max_[i] && row_max_[i] > -infinity) {
      const T factor = std::exp(row_max_[i] - largest);
      scale(accumulators_, i, value_dim_, factor);
      row_sum_[i] *= factor;
    }
    row_sum_[i] += exponentiate(scores, padded, shift);
    row_max_[i] = largest;
  }

  void accumulate(const Matrix& values, std::int64_t count) const {
    multiply(scores_, rows_, values, count, value_dim_, accumulators_, true);
  }

  /// After the last block: a score that has no value.
  void add_sink(std::int64_t i, T sink) {
    // It may be the only score, and an infinite one spoils the row as any other does.
    const T shift = row_max_[i] == -infinity || sink == infinity ? sink : row_max_[i];
    if (sink != -infinity) row_sum_[i] += std::exp(sink - shift);
  }
  T row_sum(std::int64_t i) const { return row_sum_[i]; }
  /// Each row ends with one of these two.
  void normalize(std::int64_t i) const { scale(accumulators_, i, value_dim_, 1 / row_sum_[i]); }
  void clear(std::int64_t i) const { std::fill_n(row(accumulators_, i), value_dim_, T{0}); }
  const Matrix& results() const { return accumulators_; }

 private:
  static T* row(const Matrix& matrix, std::int64_t i) {
    return static_cast<T*>(matrix.data) + i * matrix.row_stride;
  }

  CacheCall cache_call(const Matrix& a, const Matrix& out, const void* const* rows, std::int64_t count,
                       std::int64_t width) const {
    return {static_cast<const float*>(a.data),
            a.row_stride,
            static_cast<float*>(out.data),
            out.row_stride,
            rows_,
            rows,
            count,
            width};
  }

  void scale(const Matrix& matrix, std::int64_t i, std::int64_t count, T factor) const {
    const Block values{row(matrix, i)};
    scale_({.in = {values, {&factor, 0, true}}, .out = values, .columns = count});
  }

  void multiply(const Matrix& a, std::int64_t m, const Matrix& b, std::int64_t k, std::int64_t n,
                const Matrix& out, bool accumulates) const {
    const std::int64_t width = arithmetic_.panel_width;
    for (std::int64_t column = 0; column < n; column += width) {
      const std::int64_t count = std::min(width, n - column);
      pack_panel(arithmetic_, b.from(0, column), k, count, panel_);
      T* accumulators = row(out, 0) + column;
      arithmetic_.multiply({.a = a.data,
                            .a_stride = a.row_stride,
                            .b = panel_,
                            .out = accumulators,
                            .out_stride = out.row_stride,
                            .m = m,
                            .n = round_up(count, arithmetic_.lanes),
                            .k = k,
                            .initial = accumulates ? accumulators : nullptr,
                            .initial_stride = out.row_stride});
    }
  }

  float largest_of(const float* x, std::int64_t count) const {
    return routines_.reduce(Combine::max, x, count);
  }
  double largest_of(const double* x, std::int64_t count) const { return *std::max_element(x, x + count); }

  float exponentiate(float* x, std::int64_t count, float shift) const {
    return routines_.exponentiate(x, count, shift);
  }
  double exponentiate(double* x, std::int64_t count, double shift) const {
    double total = 0;
    for (std::int64_t i = 0; i < count; ++i) total += x[i] = std::exp(x[i] - shift);
    return total;
  }

  const std::int64_t head_dim_;
  const std::int64_t value_dim_;
  const Arithmetic& arithmetic_;
  const Routines& routines_;
  Map scale_;
  Matrix queries_;
  Matrix scores_;
  Matrix accumulators_;
  void* panel_;
  std::int64_t rows_ = 0;
  T row_max_[most_queries];
  T row_sum_[most_queries];
};

}  // namespace ingot::cpu
