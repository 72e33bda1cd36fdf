// The builtins for AMD's MFMA and WMMA instructions, lane by lane, and for its buffer loads, transposing
// reads, byte permutations and conversions of codes. The layouts are those of AMD's Matrix Instruction
// Calculator, and nothing here is shared with the kernels that they check.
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
  // f8f6f4's bytes are two halves of K, each laid out as a K of 64 is.
  if (k_extent == 128) return {position + 16 * (k / 16 % 4), 16 * (k / 64) + k % 16};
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

/// A raw buffer: one with no stride.
struct Buffer {
  const char* base;
  unsigned bytes;
};

/// The offset is unsigned, and what lies past the end reads as zero.
template <class Words>
Words buffer_load(Buffer buffer, unsigned offset, int scalar_offset) {
  if (scalar_offset != 0 || (offset < buffer.bytes && buffer.bytes - offset < sizeof(Words)))
    __builtin_trap();
  return offset < buffer.bytes ? *reinterpret_cast<const Words*>(buffer.base + offset) : Words{};
}

typedef unsigned TwoWords __attribute__((vector_size(8)));
typedef unsigned FourWords __attribute__((vector_size(16)));

/// V_CVT_SCALEF32_PK_*: only the scale's exponent counts, as an E8M0. Each result is rounded to nearest even.
inline unsigned scaled_pair(Format to, float low, float high, float scale) {
  const int exponent = __builtin_bit_cast(unsigned, scale) >> 23 & 0xff;
  const auto scaled = [&](float x) {
    return exponent == 0xff ? __builtin_nanf("") : ldexpf(x, exponent - 127);
  };
  return (to == Format::f16 ? pack_halves : pack_bfloats)(scaled(low), scaled(high));
}

inline unsigned from_fp4(Format to, unsigned word, float scale, int byte) {
  const auto value = [](unsigned code) {
    constexpr float magnitudes[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
    return (code & 8) != 0 ? -magnitudes[code & 7] : magnitudes[code & 7];
  };
  return scaled_pair(to, value(word >> 8 * byte), value(word >> 8 * byte + 4), scale);
}

inline unsigned from_fp8(Format to, unsigned word, float scale, int half) {
  return scaled_pair(to, element(Format::fp8, &word, 2 * half), element(Format::fp8, &word, 2 * half + 1),
                     scale);
}

}  // namespace amd_model

#define INGOT_CONVERSION_MODEL(to, from)                                                                 \
  inline unsigned __builtin_amdgcn_cvt_scalef32_pk_##to##_##from(unsigned word, float scale, int part) { \
    return amd_model::from_##from(amd_model::Format::to, word, scale, part);                             \
  }
INGOT_CONVERSION_MODEL(f16, fp4)
INGOT_CONVERSION_MODEL(bf16, fp4)
INGOT_CONVERSION_MODEL(f16, fp8)
INGOT_CONVERSION_MODEL(bf16, fp8)

/// DS_READ_B64_TR_B16. Sixteen lanes read a matrix of 4 by 16, in row-major order, and each gets a column.
inline amd_model::TwoWords __builtin_amdgcn_ds_read_tr16_b64_v4i16(const void* address) {
  const amd_model::TwoWords mine = *static_cast<const amd_model::TwoWords*>(address);
  const int lane = thread_id() % wave_size;
  const auto* matrix = reinterpret_cast<const unsigned short*>(wave_exchange(&mine, 8)) + lane / 16 * 64;
  const auto at = [&](int row) -> unsigned { return matrix[16 * row + lane % 16]; };
  return amd_model::TwoWords{at(0) | at(1) << 16, at(2) | at(3) << 16};
}

inline amd_model::Buffer __builtin_amdgcn_make_buffer_rsrc(void* base, short stride, unsigned bytes,
                                                           int flags) {
#if defined(INGOT_CDNA)
  // DATA_FORMAT is not INVALID, and ADD_TID_ENABLE is off.
  const bool is_raw = (flags >> 15 & 15) != 0 && (flags >> 23 & 1) == 0;
#else
  // FORMAT is not INVALID, ADD_TID_ENABLE is off, and OOB_SELECT is 3.
  const bool is_raw = (flags >> 12 & 63) != 0 && (flags >> 23 & 1) == 0 && (flags >> 28 & 3) == 3;
#endif
  if (stride != 0 || !is_raw) __builtin_trap();
  return {static_cast<const char*>(base), bytes};
}

namespace amd_model {

/// BUFFER_LOAD_DWORDX4 with LDS = 1. Lane l's words go to M0 + 16 l, or zeros if they lie past the buffer's
/// end. The descriptor and M0 are scalars, and vmcnt counts each instruction.
inline void buffer_load_dwordx4_lds(FourWords descriptor, unsigned offset, char* m0) {
  const auto address = static_cast<unsigned long long>(descriptor[1] & 0xffff) << 32 | descriptor[0];
  const Buffer buffer = __builtin_amdgcn_make_buffer_rsrc(reinterpret_cast<void*>(address),
                                                          descriptor[1] >> 16, descriptor[2], descriptor[3]);
  const unsigned scalars = descriptor[0] ^ static_cast<unsigned>(m0 - shared_memory());
  if (shuffle_word(scalars, 0) != scalars) __builtin_trap();
  const FourWords words = buffer_load<FourWords>(buffer, offset, 0);
  copy_async<16>(m0 + 16 * (thread_id() % wave_size), &words, true);
  commit_copies();
}

}  // namespace amd_model

#define INGOT_LOAD_MODEL(bits, Words)                                                              \
  inline Words __builtin_amdgcn_raw_buffer_load_b##bits(amd_model::Buffer buffer, unsigned offset, \
                                                        int scalar_offset, int /*caching*/) {      \
    return amd_model::buffer_load<Words>(buffer, offset, scalar_offset);                           \
  }
INGOT_LOAD_MODEL(8, unsigned char)
INGOT_LOAD_MODEL(16, unsigned short)
INGOT_LOAD_MODEL(32, unsigned)
INGOT_LOAD_MODEL(64, amd_model::TwoWords)
INGOT_LOAD_MODEL(128, amd_model::FourWords)

/// V_PERM_B32, without the selectors from 8 on, which give signs and constants.
inline unsigned __builtin_amdgcn_perm(unsigned high, unsigned low, unsigned selectors) {
  const unsigned long long bytes = static_cast<unsigned long long>(high) << 32 | low;
  if ((selectors & 0xf8f8f8f8) != 0) __builtin_trap();
  unsigned result = 0;
  for (int shift = 0; shift < 32; shift += 8)
    result |= (bytes >> (selectors >> shift & 7) * 8 & 0xff) << shift;
  return result;
}

/// Only with 8-bit formats, and with the scales of 0 for which the compiler takes the unscaled instruction.
template <class Operand, class Accumulators>
Accumulators __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(Operand a, Operand b, Accumulators acc,
                                                              int format_a, int format_b, int, int scale_a,
                                                              int, int scale_b) {
  using namespace amd_model;
  if (format_a > 1 || format_b > 1 || scale_a != 0 || scale_b != 0) __builtin_trap();
  return multiply<128, 1>(format_a == 0 ? Format::fp8 : Format::bf8, a,
                          format_b == 0 ? Format::fp8 : Format::bf8, b, acc);
}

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
INGOT_MFMA_MODEL(f32_16x16x8bf16, bf16, 8)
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
