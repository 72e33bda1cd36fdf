// Dequantizes encoded weights into a panel of the GEMM microkernel. Every step is plain arithmetic on a lane,
// so that the loops vectorise: a float code is decoded from its fields rather than looked up.
#pragma once

#include "targets/cpu/simd/bytes.h"
#include "targets/cpu/simd/multiply.h"

namespace ingot::cpu {
namespace {

template <int Bits, bool IsSigned>
struct IntegerCode {
  static constexpr int bits = Bits;
  INGOT_INLINE static Floats decode(Ints code) {
    constexpr int sign = IsSigned ? 1 << (Bits - 1) : 0;
    return to_float((code ^ sign) - sign);
  }
};

/// The magnitudes from `FirstSpecial` on are NaN, but for an infinity at the start of the top exponent.
template <int ExponentBits, int MantissaBits, int FirstSpecial>
struct FloatCode {
  static constexpr int bits = 1 + ExponentBits + MantissaBits;
  INGOT_INLINE static Floats decode(Ints code) {
    constexpr int bias = (1 << (ExponentBits - 1)) - 1;
    constexpr int sign = 1 << (bits - 1);
    constexpr float subnormal_step = 1.0F / (1 << (bias - 1 + MantissaBits));
    const Ints magnitude = code & (sign - 1);
    Ints wide = (magnitude << (23 - MantissaBits)) + ((127 - bias) << 23);
    if constexpr (FirstSpecial < sign) wide |= (magnitude >= FirstSpecial) & 0x7f800000;
    const Floats subnormal = to_float(magnitude) * subnormal_step;
    wide = magnitude < (1 << MantissaBits) ? reinterpret<Ints>(subnormal) : wide;
    return reinterpret<Floats>(reinterpret<Bits>(wide) | reinterpret<Bits>(code & sign) << (32 - bits));
  }
};

template <class Code>
void expand(const std::uint8_t* codes, std::int64_t rows, const float* scales, const float* zeros,
            float* out) {
  constexpr int per_byte = 8 / Code::bits;
  Floats scale[panel_vectors];
  Floats zero[panel_vectors];
#pragma GCC unroll 4
  for (int v = 0; v < panel_vectors; ++v) {
    scale[v] = load(scales + v * lanes);
    zero[v] = load(zeros + v * lanes);
  }
  for (std::int64_t row = 0; row < rows; ++row, codes += panel_width, out += per_byte * panel_width) {
#pragma GCC unroll 4
    for (int v = 0; v < panel_vectors; ++v) {
      const Ints bytes = load_bytes(codes + v * lanes);
      store(out + v * lanes, (Code::decode(per_byte == 2 ? bytes & 15 : bytes) - zero[v]) * scale[v]);
      if constexpr (per_byte == 2)
        store(out + panel_width + v * lanes, (Code::decode(bytes >> 4) - zero[v]) * scale[v]);
    }
  }
}

Expansion expansion(DType code) {
  switch (code) {
    case DType::u4: return expand<IntegerCode<4, false>>;
    case DType::i4: return expand<IntegerCode<4, true>>;
    case DType::u8: return expand<IntegerCode<8, false>>;
    case DType::i8: return expand<IntegerCode<8, true>>;
    case DType::f4e2m1: return expand<FloatCode<2, 1, 8>>;
    case DType::f8e4m3fn: return expand<FloatCode<4, 3, 0x7f>>;
    case DType::f8e5m2: return expand<FloatCode<5, 2, 0x7c>>;
    default: return nullptr;
  }
}

}  // namespace
}  // namespace ingot::cpu
