#pragma once

#include <cstdint>

#include "targets/cpu/simd/routines.h"

// Everything here and in the headers that build on it has internal linkage: see folder.cmake.
namespace ingot::cpu {
namespace {

#if defined(__AVX512F__)
constexpr int lanes = 16;
#elif defined(__AVX2__)
constexpr int lanes = 8;
#else
constexpr int lanes = 4;
#endif

using Floats = float __attribute__((vector_size(4 * lanes)));
using Doubles = double __attribute__((vector_size(4 * lanes)));
using Ints = std::int32_t __attribute__((vector_size(4 * lanes)));
using Bits = std::uint32_t __attribute__((vector_size(4 * lanes)));

template <class T, int Count>
struct VectorOf {
  using Type [[gnu::vector_size(sizeof(T) * Count)]] = T;
};
template <class T, int Count>
using Vector = typename VectorOf<T, Count>::Type;

#define INGOT_INLINE [[gnu::always_inline]] inline

template <class V = Floats>
INGOT_INLINE V load(const void* address) {
  V v;
  __builtin_memcpy(&v, address, sizeof v);
  return v;
}

template <class V>
INGOT_INLINE void store(void* address, V v) {
  __builtin_memcpy(address, &v, sizeof v);
}

template <class V>
INGOT_INLINE V reinterpret(auto v) {
  return __builtin_bit_cast(V, v);
}

/// Subtracting zero changes no number, not even a negative zero.
INGOT_INLINE Floats splat(float x) { return x - Floats{}; }

constexpr std::uint32_t sign_bit = 0x80000000U;

INGOT_INLINE Floats magnitude(Floats x) { return reinterpret<Floats>(reinterpret<Bits>(x) & ~sign_bit); }

/// `positive` with the sign of `x`.
INGOT_INLINE Floats with_sign(Floats positive, Floats x) {
  return reinterpret<Floats>(reinterpret<Bits>(positive) | (reinterpret<Bits>(x) & sign_bit));
}

/// Calls `body(channel)` for vectors that cover the channels. The last may overlap the one before it.
template <int Length = lanes>
INGOT_INLINE void for_each_vector(std::int64_t channels, auto body) {
  for (std::int64_t next = 0; next < channels; next += Length)
    body(next + Length <= channels ? next : channels - Length);
}

template <class V, class F>
INGOT_INLINE auto fold_lanes(V v, F combine) {
  if constexpr (sizeof(V) == 16) {
    v = combine(v, __builtin_shufflevector(v, v, 2, 3, 0, 1));
    return combine(v, __builtin_shufflevector(v, v, 1, 0, 3, 2))[0];
  } else if constexpr (sizeof(V) == 32) {
    return fold_lanes(
        combine(__builtin_shufflevector(v, v, 0, 1, 2, 3), __builtin_shufflevector(v, v, 4, 5, 6, 7)),
        combine);
  } else {
    return fold_lanes(combine(__builtin_shufflevector(v, v, 0, 1, 2, 3, 4, 5, 6, 7),
                              __builtin_shufflevector(v, v, 8, 9, 10, 11, 12, 13, 14, 15)),
                      combine);
  }
}

INGOT_INLINE bool any(Ints mask) {
  return fold_lanes(mask, [](auto a, auto b) { return a | b; }) != 0;
}

// NaN wins in both.
template <class T>
INGOT_INLINE T smaller(T a, T b) {
  const T ordered = b < a ? b : a;
  return b == b ? ordered : b;  // NOLINT(misc-redundant-expression)
}

template <class T>
INGOT_INLINE T larger(T a, T b) {
  const T ordered = b > a ? b : a;
  return b == b ? ordered : b;  // NOLINT(misc-redundant-expression)
}

}  // namespace
}  // namespace ingot::cpu
