// Attention's two products for a few queries, which read keys and values where they lie in a KV cache. Memory
// bounds them, so each row of the cache is prefetched while an earlier one is in use.
#pragma once

#include <cstdint>
#include <utility>

#include "targets/cpu/simd/codes.h"

namespace ingot::cpu {
namespace {

template <DType Type>
INGOT_INLINE void prefetch_row(const void* row, std::int64_t width) {
  const std::int64_t bytes = width * (Type == DType::f32 ? 4 : 2);
  for (std::int64_t i = 0; i < bytes; i += cache_line) __builtin_prefetch(static_cast<const char*>(row) + i);
}

/// The sums of neighbouring elements of a and then of b.
template <int... I>
INGOT_INLINE Floats add_neighbours(Floats a, Floats b, std::integer_sequence<int, I...>) {
  return __builtin_shufflevector(a, b, (2 * I)...) + __builtin_shufflevector(a, b, (2 * I + 1)...);
}

/// Element i is the sum of the lanes of vector i.
template <int Count = lanes>
INGOT_INLINE Floats sum_each(Floats (&vectors)[lanes]) {
  if constexpr (Count == 1) {
    return vectors[0];
  } else {
#pragma GCC unroll 8
    for (int i = 0; i < Count; i += 2)
      vectors[i / 2] = add_neighbours(vectors[i], vectors[i + 1], std::make_integer_sequence<int, lanes>());
    return sum_each<Count / 2>(vectors);
  }
}

template <DType Type, int Rows>
[[gnu::noinline]] void score_keys(const CacheCall& call, std::int64_t row) {
  constexpr int at_once = lanes / Rows;
  const float* queries = call.a + row * call.a_stride;
  for (std::int64_t first = 0; first < call.count; first += at_once) {
    const void* keys[at_once];
    for (int i = 0; i < at_once; ++i) {
      const std::int64_t key = smaller(first + i, call.count - 1);
      keys[i] = call.rows[key];
      if (row == 0) prefetch_row<Type>(call.rows[key + CacheCall::lookahead], call.width);
    }
    Floats acc[lanes];
#pragma GCC unroll 16
    for (int i = 0; i < lanes; ++i) acc[i] = Floats{};
    for (std::int64_t column = 0; column < call.width; column += lanes) {
#pragma GCC unroll 16
      for (int i = 0; i < lanes; ++i) {
        acc[i] += load(queries + i / at_once * call.a_stride + column) *
                  load_floats<Type>(keys[i % at_once], column);
      }
    }
    float scores[Rows][at_once];
    store(scores, sum_each(acc));
    for (int r = 0; r < Rows; ++r)
      __builtin_memcpy(call.out + (row + r) * call.out_stride + first, scores[r], sizeof scores[r]);
  }
}

template <DType Type, int Rows, int Vectors>
INGOT_INLINE void add_columns(const CacheCall& call, std::int64_t row, std::int64_t column) {
  const float* weights = call.a + row * call.a_stride;
  Floats acc[Rows][Vectors];
  for_each_accumulator<Rows, Vectors>([&](int r, int v)
                                          __attribute__((always_inline)) { acc[r][v] = Floats{}; });
  for (std::int64_t key = 0; key < call.count; ++key) {
    if (row + column == 0) prefetch_row<Type>(call.rows[key + CacheCall::lookahead], call.width);
    for_each_accumulator<Rows, Vectors>([&](int r, std::int64_t v) __attribute__((always_inline)) {
      acc[r][v] += weights[r * call.a_stride + key] * load_floats<Type>(call.rows[key], column + v * lanes);
    });
  }
  for_each_accumulator<Rows, Vectors>([&](int r, std::int64_t v) __attribute__((always_inline)) {
    float* out = call.out + (row + r) * call.out_stride + column + v * lanes;
    store(out, load(out) + acc[r][v]);
  });
}

template <DType Type, int Rows>
[[gnu::noinline]] void add_values(const CacheCall& call, std::int64_t row) {
  std::int64_t column = 0;
  for (; column + panel_width <= call.width; column += panel_width)
    add_columns<Type, Rows, panel_vectors>(call, row, column);
  for (; column < call.width; column += lanes) add_columns<Type, Rows, 1>(call, row, column);
}

template <auto Four, auto Two, auto One>
void by_rows(const CacheCall& call) {
  std::int64_t row = 0;
  for (; row + 4 <= call.m; row += 4) Four(call, row);
  for (; row + 2 <= call.m; row += 2) Two(call, row);
  if (row < call.m) One(call, row);
}

template <DType Type>
constexpr CacheRoutines cache_routines_for = {
    by_rows<score_keys<Type, 4>, score_keys<Type, 2>, score_keys<Type, 1>>,
    by_rows<add_values<Type, 4>, add_values<Type, 2>, add_values<Type, 1>>};

CacheRoutines cache_routines(DType type) {
  switch (type) {
    case DType::f32: return cache_routines_for<DType::f32>;
    case DType::f16: return cache_routines_for<DType::f16>;
    case DType::bf16: return cache_routines_for<DType::bf16>;
    default: return {};
  }
}

}  // namespace
}  // namespace ingot::cpu
