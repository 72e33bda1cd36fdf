// The functions of ir/functions.h that the C library lacks, and the conversions of base/elements.h.
#pragma once

#include "kernels/prelude.cuh"

namespace fn {

template <class T>
constexpr bool is_float = is_same<T, float> || is_same<T, double>;
template <class T>
constexpr bool is_signed = static_cast<T>(-1) < static_cast<T>(0);

/// The type in which arithmetic on T wraps instead of overflowing.
template <class T>
using Wrapping = Choose<is_float<T>, T, Choose<sizeof(T) == 8, u64, u32>>;

template <class T>
INGOT_DEVICE T add(T a, T b) {
  return static_cast<T>(static_cast<Wrapping<T>>(a) + static_cast<Wrapping<T>>(b));
}

template <class T>
INGOT_DEVICE T sub(T a, T b) {
  return static_cast<T>(static_cast<Wrapping<T>>(a) - static_cast<Wrapping<T>>(b));
}

template <class T>
INGOT_DEVICE T mul(T a, T b) {
  return static_cast<T>(static_cast<Wrapping<T>>(a) * static_cast<Wrapping<T>>(b));
}

template <class T>
INGOT_DEVICE T neg(T x) {
  return static_cast<T>(-static_cast<Wrapping<T>>(x));
}

template <class T>
INGOT_DEVICE T sign(T x) {
  return x > T{0} ? T{1} : is_signed<T> && x < T{0} ? static_cast<T>(-1) : x;
}

template <class T>
INGOT_DEVICE T min(T a, T b) {
  if constexpr (is_same<T, float>) return min_with_nan(a, b);
  return a < b || a != a ? a : b;
}

template <class T>
INGOT_DEVICE T max(T a, T b) {
  if constexpr (is_same<T, float>) return max_with_nan(a, b);
  return a > b || a != a ? a : b;
}

// Of integers. Reporting a zero divisor is left to the caller.

template <class T>
INGOT_DEVICE T abs(T x) {
  return is_signed<T> && x < T{0} ? neg(x) : x;
}

template <class T>
INGOT_DEVICE T div(T a, T b) {
  if (is_signed<T> && b == static_cast<T>(-1)) return neg(a);
  return b == 0 ? T{0} : static_cast<T>(a / b);
}

template <class T>
INGOT_DEVICE T rem(T a, T b) {
  return b == 0 || (is_signed<T> && b == static_cast<T>(-1)) ? T{0} : static_cast<T>(a % b);
}

template <class T>
INGOT_DEVICE T pow(T base, T exponent) {
  if (is_signed<T> && exponent < T{0} && base != 1 && base != static_cast<T>(-1)) return 0;
  T power = 1;
  for (auto bits = static_cast<Unsigned<sizeof(T)>>(exponent); bits != 0; bits >>= 1) {
    if ((bits & 1) != 0) power = mul(power, base);
    base = mul(base, base);
  }
  return power;
}

template <class T>
INGOT_DEVICE T shift_left(T x, T count) {
  return static_cast<Wrapping<T>>(count) < 8 * sizeof(T)
             ? static_cast<T>(static_cast<Wrapping<T>>(x) << count)
             : T{0};
}

template <class T>
INGOT_DEVICE T shift_right(T x, T count) {
  if (static_cast<Wrapping<T>>(count) < 8 * sizeof(T)) return static_cast<T>(x >> count);
  return is_signed<T> && x < T{0} ? static_cast<T>(-1) : T{0};
}

// Of floats, as accurate as the C library.

INGOT_DEVICE float rsqrt(float x) { return reciprocal_root(x); }
INGOT_DEVICE double rsqrt(double x) { return 1.0 / ::sqrt(x); }
INGOT_DEVICE float sigmoid(float x) { return 1.0F / (1.0F + ::expf(-x)); }
INGOT_DEVICE double sigmoid(double x) { return 1.0 / (1.0 + ::exp(-x)); }
INGOT_DEVICE float gelu(float x) { return 0.5F * x * ::erfcf(x * -0.70710678F); }
INGOT_DEVICE double gelu(double x) { return 0.5 * x * ::erfc(x * -0.70710678118654752); }

template <class T>
INGOT_DEVICE T silu(T x) {
  return x * sigmoid(x);
}

/// gelu_tanh(x) is x * sigmoid(x * (linear + cubic * x * x)).
constexpr double gelu_linear = 1.5957691216057308;
constexpr double gelu_cubic = gelu_linear * 0.044715;

template <class T>
INGOT_DEVICE T gelu_tanh(T x) {
  return x * sigmoid(x * (static_cast<T>(gelu_linear) + static_cast<T>(gelu_cubic) * x * x));
}

// For results that are bound for 16 bits. Each errs by a fraction of float16's rounding.

constexpr float log2_e = 1.44269504F;
/// Below this, tanh and erf are straight to 4e-5; their formulas would lose more by cancellation.
constexpr float nearly_linear = 0.01F;

INGOT_DEVICE float quick_div(float a, float b) { return a * quick_reciprocal(b); }
INGOT_DEVICE float quick_exp(float x) { return quick_exp2(x * log2_e); }
INGOT_DEVICE float quick_sigmoid(float x) { return quick_reciprocal(1.0F + quick_exp2(x * -log2_e)); }
INGOT_DEVICE float quick_silu(float x) { return x * quick_sigmoid(x); }

INGOT_DEVICE float quick_tanh(float x) {
  const float curve = 1.0F - 2.0F * quick_reciprocal(1.0F + quick_exp2(x * (2 * log2_e)));
  return ::fabsf(x) < nearly_linear ? x : curve;
}

INGOT_DEVICE float quick_gelu_tanh(float x) {
  constexpr auto linear = static_cast<float>(gelu_linear * -log2_e);
  constexpr auto cubic = static_cast<float>(gelu_cubic * -log2_e);
  return x * quick_reciprocal(1.0F + quick_exp2(x * (linear + cubic * (x * x))));
}

/// The chance that a standard normal variable exceeds t >= 0, within 2e-6: a minimax fit of its logarithm.
INGOT_DEVICE float normal_tail(float t) {
  float power = -4.91615268e-4F;
  power = power * t + 7.22390600e-3F;
  power = power * t - 5.22095002e-2F;
  power = power * t - 4.59531755e-1F;
  power = power * t - 1.15102279F;
  return quick_exp2(power * t - 1.0F);
}

INGOT_DEVICE float quick_gelu(float x) {
  const float tail = normal_tail(::fabsf(x));
  return x * (x > 0.0F ? 1.0F - tail : tail);
}

INGOT_DEVICE float quick_erf(float x) {
  const float curve = ::copysignf(1.0F - 2.0F * normal_tail(::fabsf(x) * 1.41421356F), x);
  return ::fabsf(x) < nearly_linear ? x * 1.12837917F : curve;
}

/// For results that are bound for 8 bits: within |x| / 4000.
INGOT_DEVICE float rough_silu(float x) {
#if defined(__CUDA_ARCH__)
  const float half = 0.5F * x;
  float curve;
  asm("tanh.approx.f32 %0, %1;" : "=f"(curve) : "f"(half));
  return ::fmaf(half, curve, half);
#else
  return quick_silu(x);
#endif
}

/// Truncates a float. It saturates in 64 bits, which then wrap to T. NaN gives 0.
template <class T, class Float>
INGOT_DEVICE T to_integer(Float x) {
  constexpr auto half_range = static_cast<Float>(0x1p63);
  if constexpr (is_same<T, u64>) {
    return x >= 2 * half_range ? ~0ULL : x > 0 ? static_cast<u64>(x) : 0;
  } else {
    if (x > -half_range && x < half_range) return static_cast<T>(static_cast<i64>(x));
    return static_cast<T>(x > 0 ? ~0ULL >> 1 : x < 0 ? 1ULL << 63 : 0);
  }
}

/// Adding this leaves the nearest integer in a float's low bits.
constexpr float rounder = 0x1.8p23F;

/// For i8 and u8. A chip's own conversion has a fraction of an addition's speed.
template <class T>
INGOT_DEVICE float byte_to_float(T x) {
  return bit_cast<float>(bit_cast<u32>(rounder) + static_cast<u32>(x)) - rounder;
}

/// Rounds four values to i8, u8 or f8e4m3fn, saturating. The first goes in the lowest byte.
template <class T>
INGOT_DEVICE u32 pack_codes(const float (&x)[4]) {
  u32 word = 0;
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
  if constexpr (is_same<T, f8e4m3fn>) {
    asm("{.reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;"
        " cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; mov.b32 %0, {low, high};}"
        : "=r"(word)
        : "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3]));
  } else {
    // The assembler makes one instruction of each two conversions and their packing.
    INGOT_UNROLL
    for (int i = 2; i >= 0; i -= 2) {
      const int low = __float2int_rn(x[i]);
      const int high = __float2int_rn(x[i + 1]);
      if constexpr (is_same<T, i8>) {
        asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, %0;" : "+r"(word) : "r"(high), "r"(low));
      } else {
        asm("cvt.pack.sat.u8.s32.b32 %0, %1, %2, %0;" : "+r"(word) : "r"(high), "r"(low));
      }
    }
  }
#else
  INGOT_UNROLL
  for (int i = 0; i < 4; ++i) {
    if constexpr (is_same<T, f8e4m3fn>) {
      word |= u32{encode<T>(min(max(x[i], -448.0F), 448.0F)).bits} << 8 * i;
    } else {
      constexpr float lowest = is_signed<T> ? -128 : 0;
      word |= (bit_cast<u32>(min(max(x[i], lowest), lowest + 255) + rounder) & 0xffU) << 8 * i;
    }
  }
#endif
  return word;
}

/// The neighbouring float whose last bit is set, if x is not exact. Rounding that to a narrower type gives
/// what rounding x directly would.
INGOT_DEVICE float rounded_to_odd(double x) {
  const auto nearest = static_cast<float>(x);
  if (nearest == x || x != x) return nearest;
  return bit_cast<float>((bit_cast<u32>(nearest) - (::fabs(static_cast<double>(nearest)) > ::fabs(x))) | 1U);
}

INGOT_DEVICE u64 mix_bits(u64 x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9ULL;
  x = (x ^ (x >> 27)) * 0x94d049bb133111ebULL;
  return x ^ (x >> 31);
}

/// As in ir/random.h.
INGOT_DEVICE float random_unit(u64 seed, u64 run, u64 index) {
  constexpr u64 golden = 0x9e3779b97f4a7c15ULL;
  const u64 bits = mix_bits(mix_bits(seed + golden * (run + 1)) + golden * (index + 1));
  return static_cast<float>(static_cast<u32>(bits >> 40)) * 0x1p-24F;
}

// The ways of combining two values. `identity` is the result of combining none.

struct Sum {
  template <class T>
  static INGOT_DEVICE T identity() {
    return T{0};
  }
  template <class T>
  static INGOT_DEVICE T of(T a, T b) {
    return add(a, b);
  }
};

struct Product {
  template <class T>
  static INGOT_DEVICE T identity() {
    return T{1};
  }
  template <class T>
  static INGOT_DEVICE T of(T a, T b) {
    return mul(a, b);
  }
};

struct Min {
  template <class T>
  static INGOT_DEVICE T identity() {
    if constexpr (is_float<T>) {
      return infinity;
    } else {
      return static_cast<T>(~0ULL >> (64 - 8 * sizeof(T) + is_signed<T>));
    }
  }
  template <class T>
  static INGOT_DEVICE T of(T a, T b) {
    return min(a, b);
  }
};

struct Max {
  template <class T>
  static INGOT_DEVICE T identity() {
    return is_float<T> ? neg(Min::identity<T>()) : is_signed<T> ? add(Min::identity<T>(), T{1}) : T{0};
  }
  template <class T>
  static INGOT_DEVICE T of(T a, T b) {
    return max(a, b);
  }
};

}  // namespace fn
