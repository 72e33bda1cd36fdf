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
INGOT_INLINE void for_each_vector(std::int64_t channels, auto body) {
  for (std::int64_t next = 0; next < channels; next += lanes)
    body(next + lanes <= channels ? next : channels - lanes);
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
