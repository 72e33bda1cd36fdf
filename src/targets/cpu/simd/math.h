#pragma once

#include "targets/cpu/simd/vector.h"

#ifdef __AVX512F__
#include <immintrin.h>
#endif

// Each polynomial is a minimax fit, in relative error, to the function and range that its comment gives.
namespace ingot::cpu {
namespace {

constexpr float infinity = __builtin_huge_valf();
// ln 2 in two parts, the first so short that its product with an exponent is exact.
constexpr float ln2_high = 0x1.63p-1F;
constexpr float ln2_low = -2.12194440e-4F;

/// The coefficients start with the highest power's.
INGOT_INLINE Floats polynomial(Floats x, float highest, auto... rest) {
  Floats sum = splat(highest);
  ((sum = sum * x + rest), ...);
  return sum;
}

[[maybe_unused]] INGOT_INLINE Floats power_of_two(Ints n) {
  return reinterpret<Floats>((reinterpret<Bits>(n) + 127) << 23);
}

/// (exp(r) - 1) / r for |r| <= ln(2) / 2.
INGOT_INLINE Floats exp_slope(Floats r) {
  return polynomial(r, 0.0013901285F, 0.008363162F, 0.041666854F, 0.16666578F, 0.5F, 1.0F);
}

/// exp(x) = fraction * 2^exponent.
struct Scaled {
  Floats fraction;
  Ints exponent;
  Floats real_exponent;
};

INGOT_INLINE Scaled scaled_exp(Floats x) {
  // Adding this leaves the nearest integer at the low end of the mantissa.
  constexpr float rounder = 0x1.8p23F;
  const Floats shifted = x * 1.44269504F + rounder;
  const Floats n = shifted - rounder;
  const Floats r = x - n * ln2_high - n * ln2_low;
  return {exp_slope(r) * r + 1.0F,
          reinterpret<Ints>(reinterpret<Bits>(shifted) - reinterpret<Bits>(splat(rounder))), n};
}

// Masked scores vanish without arithmetic that underflows, which is very slow on some processors.
constexpr float exp_is_zero_below = -104.0F;
constexpr float exp_is_subnormal_below = -87.3F;
constexpr float exp_is_infinite_above = 89.0F;

#ifdef __AVX512F__
INGOT_INLINE Floats exp_from(float lowest, Floats x) {
  const Scaled scaled = scaled_exp(x);
  return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, splat(lowest), _CMP_NLT_UQ), scaled.fraction,
                                scaled.real_exponent);
}
#endif

INGOT_INLINE Floats exp(Floats x) {
#ifdef __AVX512F__
  // The minimum is its second operand if that is NaN.
  return exp_from(exp_is_zero_below, _mm512_maskz_min_ps(0xffff, splat(exp_is_infinite_above), x));
#else
  const Ints vanishes = x < exp_is_zero_below;
  x = vanishes ? Floats{} : x;
  const Scaled scaled = scaled_exp(x > exp_is_infinite_above ? splat(exp_is_infinite_above) : x);
  // Two factors reach the subnormal numbers and infinity, which one cannot.
  const Ints half = scaled.exponent >> 1;
  return vanishes ? Floats{} : scaled.fraction * power_of_two(half) * power_of_two(scaled.exponent - half);
#endif
}

/// For x <= 0. A subnormal result becomes zero.
INGOT_INLINE Floats exp_of_negative(Floats x) {
#ifdef __AVX512F__
  return exp_from(exp_is_subnormal_below, x);
#else
  const Scaled scaled = scaled_exp(x);
  return x < exp_is_subnormal_below ? Floats{} : scaled.fraction * power_of_two(scaled.exponent);
#endif
}

INGOT_INLINE Floats log(Floats x) {
  const Ints subnormal = x < 0x1p-126F;
  constexpr std::uint32_t root_half = 0x3f3504f3U;
  const Bits bits = reinterpret<Bits>(subnormal ? x * 0x1p23F : x) - root_half;
  const Floats exponent = __builtin_convertvector((reinterpret<Ints>(bits) >> 23) - (subnormal & 23), Floats);
  const Floats f = reinterpret<Floats>((bits & 0x7fffffU) + root_half) - 1.0F;
  // log(1 + f) = 2 atanh(s), whose first term 2 s equals f - s f.
  const Floats s = f / (f + 2.0F);
  const Floats tail = s * s * polynomial(s * s, 2.0F / 9, 2.0F / 7, 2.0F / 5, 2.0F / 3);
  const Floats finite = exponent * ln2_high + (f + (s * (tail - f) + exponent * ln2_low));
  const Floats otherwise = x == 0.0F ? splat(-infinity) : splat(__builtin_nanf(""));
  return x > 0.0F ? (x == infinity ? x : finite) : otherwise;
}

INGOT_INLINE Floats expm1(Floats x) { return magnitude(x) < 0.3465F ? x * exp_slope(x) : exp(x) - 1.0F; }

INGOT_INLINE Floats log1p(Floats x) {
  const Floats sum = x + 1.0F;
  // The quotient makes up for the rounding of the sum.
  const Floats corrected = log(sum) * (x / (sum - 1.0F));
  return ((sum == 1.0F) | (x == infinity)) ? x : corrected;
}

INGOT_INLINE Floats sigmoid(Floats x) {
  const Floats e = exp_of_negative(-magnitude(x));
  return (x < 0.0F ? e : splat(1.0F)) / (e + 1.0F);
}

INGOT_INLINE Floats tanh(Floats x) {
  const Floats a = magnitude(x);
  const Floats s = a * a;
  // (tanh(a) / a - 1) / a^2 for a <= 0.625.
  const Floats near =
      a + a * s * polynomial(s, -0.006096905F, 0.020997332F, -0.05385095F, 0.13332771F, -0.33333328F);
  const Floats e = exp_of_negative(a * -2.0F);
  return with_sign(a < 0.625F ? near : 1.0F - (e + e) / (e + 1.0F), x);
}

/// The chance that a standard normal variable exceeds a >= 0, given a^2 / 2.
INGOT_INLINE Floats normal_tail(Floats a, Floats half_square) {
  const Floats t = 1.0F / (a * 0.35F + 1.0F);
  // The chance times exp(a^2 / 2) / t, for a <= 14.5.
  return exp_of_negative(-half_square) * t *
         polynomial(t, -0.029158223F, 0.14403254F, -0.25584227F, 0.15932333F, -0.023214782F, 0.10555349F,
                    0.11982105F, 0.13986355F, 0.1396213F);
}

INGOT_INLINE Floats erf(Floats x) {
  const Floats a = magnitude(x);
  const Floats s = a * a;
  // erf(a) / a for a <= 1.
  const Floats near = a * polynomial(s, 7.8538535e-05F, -0.00080101914F, 0.0051883273F, -0.026853811F,
                                     0.112835854F, -0.37612626F, 1.1283791F);
  return with_sign(a < 1.0F ? near : 1.0F - normal_tail(a * 1.41421356F, s) * 2.0F, x);
}

INGOT_INLINE Floats gelu(Floats x) {
  const Floats tail = normal_tail(magnitude(x), x * x * 0.5F);
  return x * (x > 0.0F ? 1.0F - tail : tail);
}

INGOT_INLINE Floats gelu_tanh(Floats x) {
  constexpr double slope = 1.5957691216057308;  // 2 sqrt(2 / pi)
  return x * sigmoid(x * (x * x * float{slope * 0.044715} + float{slope}));
}

/// sin(x + Quarters * pi / 2).
template <int Quarters>
INGOT_INLINE Floats sine(Floats x) {
  constexpr float rounder = 0x1.8p23F;
  const Floats shifted = x * 0.63661977F + rounder;
  // Near a multiple of pi / 2 most bits cancel, so this is in float64. The first product is exact.
  using Wide = Vector<double, lanes>;
  const Wide n = __builtin_convertvector(shifted - rounder, Wide);
  const Wide rest = __builtin_convertvector(x, Wide) - n * 0x1.921fb544p0 - n * 6.077100506506192e-11;
  const Floats r = __builtin_convertvector(rest, Floats);
  // Taylor's series, since |r| is little over pi / 4.
  const Floats s = r * r;
  const Floats odd = r * polynomial(s, 1.0F / 362880, -1.0F / 5040, 1.0F / 120, -1.0F / 6, 1.0F);
  const Floats even = polynomial(s, -1.0F / 3628800, 1.0F / 40320, -1.0F / 720, 1.0F / 24, -0.5F, 1.0F);
  const Bits quarter = reinterpret<Bits>(shifted) + Quarters;
  auto result =
      reinterpret<Floats>(reinterpret<Bits>((quarter & 1) != 0 ? even : odd) ^ ((quarter & 2) << 30));

  constexpr float largest_reduced = 0x1p20F;
  const Ints is_large = magnitude(x) > largest_reduced;
  if (!any(is_large)) return result;
  for (int i = 0; i < lanes; ++i) {
    if (is_large[i] != 0) result[i] = Quarters == 0 ? __builtin_sinf(x[i]) : __builtin_cosf(x[i]);
  }
  return result;
}

/// Ties go to even.
INGOT_INLINE Floats round(Floats x) {
  const Floats a = magnitude(x);
  return with_sign(a < 0x1p23F ? a + 0x1p23F - 0x1p23F : a, x);
}

INGOT_INLINE Floats floor(Floats x) {
  const Floats nearest = round(x);
  return nearest > x ? nearest - 1.0F : nearest;
}

INGOT_INLINE Floats sqrt(Floats x) {
  float roots[lanes];
  store(roots, x);
#pragma omp simd
  for (int i = 0; i < lanes; ++i) roots[i] = __builtin_sqrtf(roots[i]);
  return load(roots);
}

}  // namespace
}  // namespace ingot::cpu
