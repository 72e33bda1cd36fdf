// The builtins for AMD's MFMA and WMMA instructions, lane by lane. The layouts are those of AMD's Matrix
// Instruction Calculator, and nothing here is shared with the kernels that they check.
#pragma once

#include "kernels/platform_simulated.cuh"

namespace amd_model {

enum class Format { f32, f16, bf16, fp8, bf8, i8, u8 };

/// Where a wave holds an element.
struct Place {
  int lane;
  int index;
};

#if defined(INGOT_CDNA)
constexpr int lane_k(int k_extent) { return k_extent / 4; }
constexpr Place operand_place(int k_extent, int /*bytes*/, int position, int k) {
  return {position + 16 * (k / (k_extent / 4)), k % (k_extent / 4)};
}
constexpr Place sum_place(int row, int column) { return {16 * (row / 4) + column, row % 4}; }
#elif INGOT_RDNA == 3
/// Lanes 16 to 31 must repeat the operands of lanes 0 to 15.
constexpr int lane_k(int k_extent) { return k_extent; }
constexpr Place operand_place(int /*k_extent*/, int /*bytes*/, int position, int k) { return {position, k}; }
constexpr Place sum_place(int row, int column) { return {16 * (row % 2) + column, row / 2}; }
#else
constexpr int lane_k(int k_extent) { return k_extent / 2; }
constexpr Place operand_place(int /*k_extent*/, int bytes, int position, int k) {
  if (bytes == 2) return {position + 16 * (k / 4 % 2), 4 * (k / 8) + k % 4};
  return {position + 16 * (k / 8), k % 8};
}
constexpr Place sum_place(int row, int column) { return {16 * (row / 8) + column, row % 8}; }
#endif

constexpr int bytes_of(Format format) {
  return format == Format::f32 ? 4 : format == Format::f16 || format == Format::bf16 ? 2 : 1;
}

/// CDNA 3 reads 8-bit floats as FNUZ, and later chips as the Open Compute Project defines them.
inline float eight_bit_float(unsigned code, int fraction_bits) {
#if INGOT_CDNA == 3
  const int bias = 64 >> fraction_bits;
  if (code == 0x80) return __builtin_nanf("");
#else
  const int bias = (64 >> fraction_bits) - 1;
  if (fraction_bits == 2) return half_bits_to_float(static_cast<unsigned short>(code << 8));
  if (code % 0x80 == 0x7f) return __builtin_nanf("");
#endif
  const int exponent = code % 0x80 >> fraction_bits;
  const int significand = code % (1 << fraction_bits) + (exponent > 0 ? 1 << fraction_bits : 0);
  const float magnitude = ldexpf(significand, (exponent > 0 ? exponent : 1) - bias - fraction_bits);
  return code < 0x80 ? magnitude : -magnitude;
}

inline float element(Format format, const void* registers, int index) {
  unsigned bits = 0;
  __builtin_memcpy(&bits, static_cast<const char*>(registers) + index * bytes_of(format), bytes_of(format));
#if INGOT_CDNA == 2
  // Subnormals of 16 bits count as zero.
  if (bytes_of(format) == 2 && (bits & (format == Format::f16 ? 0x7c00 : 0x7f80)) == 0) return 0;
#endif
  switch (format) {
    case Format::f32: return __builtin_bit_cast(float, bits);
    case Format::f16: return half_bits_to_float(static_cast<unsigned short>(bits));
    case Format::bf16: return __builtin_bit_cast(float, bits << 16);
    case Format::fp8: return eight_bit_float(bits, 3);
    case Format::bf8: return eight_bit_float(bits, 2);
    case Format::i8: return static_cast<signed char>(bits);
    default: return static_cast<float>(bits);
  }
}

/// D = A B + C, for A of 16 by `k_extent` elements of `bytes` each, and B of `k_extent` by 16.
template <int k_extent, int bytes, class Operand, class Accumulators>
__attribute__((noinline)) Accumulators multiply(Format format_a, Operand a, Format format_b, Operand b,
                                                Accumulators acc) {
  static_assert(sizeof(Operand) == lane_k(k_extent) * bytes &&
                sizeof(Accumulators) * wave_size == 16 * 16 * 4);
  struct Lane {
    float a[lane_k(k_extent)];
    float b[lane_k(k_extent)];
  } mine;
  for (int i = 0; i < lane_k(k_extent); ++i) {
    mine.a[i] = element(format_a, &a, i);
    mine.b[i] = element(format_b, &b, i);
  }
  const auto* lanes = reinterpret_cast<const Lane*>(wave_exchange(&mine, sizeof(mine)));
  const int lane = thread_id() % wave_size;
  if (lane_k(k_extent) == k_extent && __builtin_memcmp(&lanes[lane % 16], &mine, sizeof(mine)) != 0)
    __builtin_trap();
  const int column = lane % 16;
  for (int row = 0; row < 16; ++row) {
    const Place result = sum_place(row, column);
    if (result.lane != lane) continue;
    double sum = acc[result.index];
    for (int k = 0; k < k_extent; ++k) {
      const Place left = operand_place(k_extent, bytes, row, k);
      const Place right = operand_place(k_extent, bytes, column, k);
      sum += static_cast<double>(lanes[left.lane].a[left.index]) * lanes[right.lane].b[right.index];
    }
    if (format_a == Format::i8 || format_a == Format::u8) {
      acc[result.index] = static_cast<int>(static_cast<long long>(sum));
    } else {
      acc[result.index] = static_cast<float>(sum);
    }
  }
  return acc;
}

}  // namespace amd_model

#define INGOT_MODEL(name, format, k_extent, ...)                                                            \
  template <class Operand, class Accumulators>                                                              \
  Accumulators __builtin_amdgcn_##name(Operand a, Operand b, Accumulators acc __VA_OPT__(, ) __VA_ARGS__) { \
    using namespace amd_model;                                                                              \
    return multiply<k_extent, bytes_of(Format::format)>(Format::format, a, Format::format, b, acc);         \
  }
// The last three arguments broadcast among lanes, which no kernel asks for.
#define INGOT_MFMA_MODEL(name, format, k_extent) INGOT_MODEL(mfma_##name, format, k_extent, int, int, int)
#define INGOT_BYTES_MODEL(name)                                                                              \
  template <class Operand, class Accumulators>                                                               \
  Accumulators __builtin_amdgcn_##name(bool signed_a, Operand a, bool signed_b, Operand b, Accumulators acc, \
                                       bool clamp) {                                                         \
    using namespace amd_model;                                                                               \
    if (clamp) __builtin_trap();                                                                             \
    return multiply<16, 1>(signed_a ? Format::i8 : Format::u8, a, signed_b ? Format::i8 : Format::u8, b,     \
                           acc);                                                                             \
  }

INGOT_MFMA_MODEL(f32_16x16x4f32, f32, 4)
INGOT_MFMA_MODEL(f32_16x16x16f16, f16, 16)
INGOT_MFMA_MODEL(f32_16x16x16bf16_1k, bf16, 16)
INGOT_MFMA_MODEL(f32_16x16x32_f16, f16, 32)
INGOT_MFMA_MODEL(f32_16x16x32_bf16, bf16, 32)
INGOT_MFMA_MODEL(f32_16x16x32_fp8_fp8, fp8, 32)
INGOT_MFMA_MODEL(f32_16x16x32_bf8_bf8, bf8, 32)
INGOT_MFMA_MODEL(i32_16x16x16i8, i8, 16)
INGOT_MFMA_MODEL(i32_16x16x32_i8, i8, 32)
INGOT_MFMA_MODEL(i32_16x16x64_i8, i8, 64)
INGOT_MODEL(wmma_f32_16x16x16_f16_w32, f16, 16)
INGOT_MODEL(wmma_f32_16x16x16_bf16_w32, bf16, 16)
INGOT_BYTES_MODEL(wmma_i32_16x16x16_iu8_w32)
INGOT_MODEL(wmma_f32_16x16x16_f16_w32_gfx12, f16, 16)
INGOT_MODEL(wmma_f32_16x16x16_bf16_w32_gfx12, bf16, 16)
INGOT_MODEL(wmma_f32_16x16x16_fp8_fp8_w32_gfx12, fp8, 16)
INGOT_MODEL(wmma_f32_16x16x16_bf8_bf8_w32_gfx12, bf8, 16)
INGOT_BYTES_MODEL(wmma_i32_16x16x16_iu8_w32_gfx12)
