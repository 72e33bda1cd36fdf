// Operations that have a portable definition, and a single instruction on some chips.
#pragma once

#include "kernels/platform.cuh"

/// NaN wins.
INGOT_DEVICE float max_with_nan(float a, float b) {
#if defined(__CUDA_ARCH__)
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
#else
  return a > b || a != a ? a : b;
#endif
}

INGOT_DEVICE float min_with_nan(float a, float b) {
#if defined(__CUDA_ARCH__)
  float result;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
#else
  return a < b || a != a ? a : b;
#endif
}

/// The two halves of a packed pair.
INGOT_DEVICE void unpack_halves(unsigned pair, float& low, float& high) {
#if defined(__CUDA_ARCH__)
  asm("{.reg .b16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high;}"
      : "=f"(low), "=f"(high)
      : "r"(pair));
#else
  low = half_bits_to_float(static_cast<unsigned short>(pair));
  high = half_bits_to_float(static_cast<unsigned short>(pair >> 16));
#endif
}

/// The low halves of two words, or if `which` is 1 their high halves, as one word.
INGOT_DEVICE unsigned halves_of(unsigned low, unsigned high, int which) {
#if defined(__CUDA_ARCH__)
  return __byte_perm(low, high, which == 0 ? 0x5410 : 0x7632);
#elif defined(__HIP__)
  return __builtin_amdgcn_perm(high, low, which == 0 ? 0x05040100 : 0x07060302);
#else
  return which == 0 ? (low & 0xffffU) | high << 16 : low >> 16 | (high & 0xffff0000U);
#endif
}

/// `max_with_nan` of each half of two packed pairs of float16.
INGOT_DEVICE unsigned max_of_half_pairs(unsigned a, unsigned b) {
#if defined(__CUDA_ARCH__)
  unsigned result;
  asm("max.NaN.f16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
  return result;
#else
  float a_low, a_high, b_low, b_high;
  unpack_halves(a, a_low, a_high);
  unpack_halves(b, b_low, b_high);
  return pack_halves(max_with_nan(a_low, b_low), max_with_nan(a_high, b_high));
#endif
}

/// The maximum of each half of two packed pairs of 16-bit integers, which are `short` or `unsigned short`.
template <class Short>
INGOT_DEVICE unsigned max_of_short_pairs(unsigned a, unsigned b) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  if constexpr (static_cast<Short>(-1) < 0) {
    asm("max.s16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  } else {
    asm("max.u16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  }
  return a;
#else
  const unsigned low = static_cast<Short>(a) > static_cast<Short>(b) ? a : b;
  const unsigned high = static_cast<Short>(a >> 16) > static_cast<Short>(b >> 16) ? a : b;
  return (low & 0xffffU) | (high & 0xffff0000U);
#endif
}

/// `pack_halves` of the values' maxima with zero.
INGOT_DEVICE unsigned pack_rectified_halves(float low, float high) {
#if defined(__CUDA_ARCH__)
  unsigned pair;
  asm("cvt.rn.relu.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
#else
  return pack_halves(max_with_nan(low, 0.0F), max_with_nan(high, 0.0F));
#endif
}

/// A product that is rounded even if a sum follows it.
INGOT_DEVICE float rounded_product(float a, float b) {
#if defined(__CUDA_ARCH__)
  return __fmul_rn(a, b);
#elif defined(__HIP__)
  float product = a * b;
  asm("" : "+v"(product));
  return product;
#else
  const volatile float product = a * b;
  return product;
#endif
}

/// Within 2 units in the last place.
INGOT_DEVICE float reciprocal_root(float x) {
#if defined(__CUDA_ARCH__) || defined(__HIP__)
  return rsqrtf(x);
#else
  return 1.0F / sqrtf(x);
#endif
}

/// The top half of the 64-bit product.
INGOT_DEVICE unsigned multiply_high(unsigned a, unsigned b) {
#if defined(__CUDA_ARCH__)
  return __umulhi(a, b);
#else
  return static_cast<unsigned>(static_cast<unsigned long long>(a) * b >> 32);
#endif
}

/// A number that all the lanes of a wave agree on. AMD's compiler must know that, for a branch on it to take
/// the wave past one side's barriers and matrix instructions, rather than through them with no lane active.
INGOT_DEVICE int same_in_wave(int number) {
#if defined(__HIP__)
  return __builtin_amdgcn_readfirstlane(number);
#else
  return number;
#endif
}

/// AMD's compiler would put off a whole MMA until its first use, and hold every operand until then.
template <class T>
INGOT_DEVICE void compute_by_now([[maybe_unused]] T& value) {
#if defined(__HIP__)
  asm volatile("" : "+v"(value));
#endif
}

/// What one `prefetch` is counted on to bring.
constexpr int prefetched_bytes = 64;

/// A hint to bring the memory at `address` into the last-level cache.
INGOT_DEVICE void prefetch([[maybe_unused]] const void* address) {
#if defined(__CUDA_ARCH__)
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
}

/// The same for whole multiples of 16 bytes. A whole wave calls it.
INGOT_DEVICE void prefetch_range([[maybe_unused]] const void* first, [[maybe_unused]] int bytes) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  if (thread_id() % wave_size == 0)
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(first), "r"(bytes));
#elif defined(__CUDA_ARCH__)
  for (int byte = thread_id() % wave_size * prefetched_bytes; byte < bytes;
       byte += wave_size * prefetched_bytes)
    prefetch(static_cast<const char*>(first) + byte);
#endif
}

/// A GPU faults on a misaligned access, which a host would let pass.
template <int bytes>
INGOT_DEVICE void require_aligned([[maybe_unused]] const void* address) {
#if defined(INGOT_SIMULATED)
  if (reinterpret_cast<unsigned long long>(address) % bytes != 0) __builtin_trap();
#endif
}
