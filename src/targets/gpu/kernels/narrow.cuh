// The conversions of the 8-bit floats and of the types narrower than a byte, as base/elements.h defines them.
#pragma once

#include "kernels/prelude.cuh"

enum class Specials { ieee, nan_all_ones, nan_sign_only, finite };

template <class T, int exponent_bits, int mantissa_bits, int bias, Specials specials>
struct NarrowFloat {
  using Value = float;
  static constexpr u32 sign_bit = 1U << (exponent_bits + mantissa_bits);
  static constexpr u32 largest_code =
      sign_bit - 1 - (specials == Specials::ieee ? 1U << mantissa_bits : specials == Specials::nan_all_ones);
  static constexpr bool has_nan_magnitude = largest_code < sign_bit - 1;
  static constexpr int dropped_bits = 23 - mantissa_bits;

  static INGOT_DEVICE float decode(T x) {
    const u32 code = x.bits & (sign_bit - 1);
    const bool negative = (x.bits & sign_bit) != 0;
    // The fields, moved to a float's places, lack only the difference between the two biases.
    float value = bit_cast<float>(code << dropped_bits) * bit_cast<float>(u32{254 - bias} << 23);
    if (code > largest_code) {
      value = specials == Specials::ieee && code == largest_code + 1 ? infinity : not_a_number;
    }
    if (specials == Specials::nan_sign_only && negative && code == 0) value = not_a_number;
    return negative ? -value : value;
  }

  static INGOT_DEVICE T encode(float x) {
    const u32 sign = bit_cast<u32>(x) >> 31 != 0 ? sign_bit : 0;
    if (x != x) return {static_cast<u8>(has_nan_magnitude ? sign | (sign_bit - 1) : sign_bit)};
    const u32 code = rounded_code(bit_cast<u32>(x) & 0x7fffffffU);
    if (code > largest_code) {
      if (specials == Specials::finite) return {static_cast<u8>(sign | largest_code)};
      return {static_cast<u8>(has_nan_magnitude ? sign | (largest_code + 1) : sign_bit)};
    }
    return {static_cast<u8>(code == 0 && specials == Specials::nan_sign_only ? 0 : sign | code)};
  }

  static INGOT_DEVICE u32 rounded_code(u32 magnitude) {
    if (magnitude < u32{128 - bias} << 23) {
      // This float's last place is the subnormals' spacing, so that adding it does the rounding.
      constexpr u32 anchor = u32{128 - bias + dropped_bits} << 23;
      return bit_cast<u32>(bit_cast<float>(magnitude) + bit_cast<float>(anchor)) - anchor;
    }
    const u32 nearly_half = (1U << (dropped_bits - 1)) - 1 + ((magnitude >> dropped_bits) & 1U);
    return (magnitude - (u32{127 - bias} << 23) + nearly_half) >> dropped_bits;
  }
};

template <class T, class Wide, int bits>
struct NarrowInteger {
  using Value = Wide;
  static INGOT_DEVICE Wide decode(T x) { return static_cast<Wide>(x.bits << (8 - bits)) >> (8 - bits); }
  static INGOT_DEVICE T encode(Wide x) { return {static_cast<u8>(x & ((1 << bits) - 1))}; }
};

// clang-format off
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ < 890
template <> struct Element<f8e4m3fn> : NarrowFloat<f8e4m3fn, 4, 3, 7, Specials::nan_all_ones> {};
#endif
template <> struct Element<f8e4m3fnuz> : NarrowFloat<f8e4m3fnuz, 4, 3, 8, Specials::nan_sign_only> {};
template <> struct Element<f8e5m2> : NarrowFloat<f8e5m2, 5, 2, 15, Specials::ieee> {};
template <> struct Element<f8e5m2fnuz> : NarrowFloat<f8e5m2fnuz, 5, 2, 16, Specials::nan_sign_only> {};
template <> struct Element<f6e2m3> : NarrowFloat<f6e2m3, 2, 3, 1, Specials::finite> {};
template <> struct Element<f6e3m2> : NarrowFloat<f6e3m2, 3, 2, 3, Specials::finite> {};
template <> struct Element<f4e2m1> : NarrowFloat<f4e2m1, 2, 1, 1, Specials::finite> {};
template <> struct Element<i4> : NarrowInteger<i4, i8, 4> {};
template <> struct Element<u4> : NarrowInteger<u4, u8, 4> {};
template <> struct Element<i2> : NarrowInteger<i2, i8, 2> {};
template <> struct Element<u2> : NarrowInteger<u2, u8, 2> {};
// clang-format on

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
template <>
struct Element<f8e4m3fn> {
  using Value = float;

  static INGOT_DEVICE float decode(f8e4m3fn x) {
    u32 halves;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(u16{x.bits}));
    return half_bits_to_float(static_cast<u16>(halves));
  }

  /// The instruction saturates, so what would round past the largest value is made NaN first.
  static INGOT_DEVICE f8e4m3fn encode(float x) {
    u16 pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(fabsf(x) > 464.0F ? not_a_number : x));
    return {static_cast<u8>(pair)};
  }
};
#endif

/// A bare exponent, which rounds up.
template <>
struct Element<f8e8m0> {
  using Value = float;
  /// The bits of 2^-127, which is subnormal as a float, and of 2^127.
  static constexpr u32 lowest = 0x00400000U;
  static constexpr u32 largest = 0x7f000000U;

  static INGOT_DEVICE float decode(f8e8m0 x) {
    return x.bits == 0xff ? not_a_number : bit_cast<float>(x.bits == 0 ? lowest : u32{x.bits} << 23);
  }

  static INGOT_DEVICE f8e8m0 encode(float x) {
    const u32 magnitude = bit_cast<u32>(x) & 0x7fffffffU;
    if (magnitude < lowest || magnitude > largest) return {0xff};
    return {static_cast<u8>(magnitude == lowest ? 0 : (magnitude + 0x7fffffU) >> 23)};
  }
};
