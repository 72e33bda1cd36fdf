// Products of float32 rows by weights that stay narrow in memory: 16-bit floats, or codes with scales. A few
// rows take each weight as it is decoded. For more, a panel is decoded once, for the GEMM microkernel. A
// float code is decoded from its fields, so that every step is plain arithmetic on a lane.
#pragma once

#include <cstdint>

#include "targets/cpu/simd/bytes.h"
#include "targets/cpu/simd/halves.h"
#include "targets/cpu/simd/multiply.h"

namespace ingot::cpu {
namespace {

/// How far ahead of their use weights are prefetched, in bytes.
constexpr std::int64_t prefetch_distance = 4096;

template <int Bytes>
INGOT_INLINE void prefetch_ahead(const void* weights) {
#pragma GCC unroll 16
  for (int i = 0; i < Bytes; i += cache_line)
    __builtin_prefetch(static_cast<const char*>(weights) + prefetch_distance + i);
}

template <int Bits, bool IsSigned>
struct IntegerCode {
  static constexpr int bits = Bits;
  static constexpr int sign = IsSigned ? 1 << (Bits - 1) : 0;
  INGOT_INLINE static Floats decode(Ints code) { return to_float((code ^ sign) - sign); }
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
using Float4Code = FloatCode<2, 1, 8>;

/// A vector from element `first` on of an array of float32, float16 or bfloat16.
template <DType Type>
INGOT_INLINE Floats load_floats(const void* array, std::int64_t first) {
  if constexpr (Type == DType::f32) {
    return load(static_cast<const float*>(array) + first);
  } else {
    const std::uint16_t* address = static_cast<const std::uint16_t*>(array) + first;
#ifdef __AVX2__
    return Type == DType::f16 ? from_halves(load<Halves>(address)) : from_bfloats(load<Halves>(address));
#else
    const Bits bits = __builtin_convertvector((load<Vector<std::uint16_t, lanes>>(address)), Bits);
    return Type == DType::f16 ? FloatCode<5, 10, 0x7c00>::decode(reinterpret<Ints>(bits))
                              : reinterpret<Floats>(bits << 16);
#endif
  }
}

/// One group's scales and zero points, in a panel of this many vectors.
template <int Vectors>
struct Group {
  INGOT_INLINE Group(const NarrowPanel& panel, std::int64_t number) {
    if (panel.scale_type == DType::bf16) {
      read<DType::bf16>(panel, number);
    } else if (panel.scale_type == DType::f16) {
      read<DType::f16>(panel, number);
    } else {
      read<DType::f32>(panel, number);
    }
  }

  template <DType Type>
  INGOT_INLINE void read(const NarrowPanel& panel, std::int64_t number) {
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) {
      const std::int64_t first = (number * Vectors + v) * lanes;
      scales[v] = load_floats<Type>(panel.scales, first);
      zeros[v] = panel.zeros != nullptr ? load_floats<Type>(panel.zeros, first) : splat(panel.zero);
    }
  }

  Floats scales[Vectors];
  Floats zeros[Vectors];
};

// Each of the next two calls `body(k - first, vector, weights)` for the rows of a panel from `first` to
// `end`.

template <DType Type>
struct HalfWeights {
  INGOT_INLINE static void visit(const NarrowPanel& panel, std::int64_t first, std::int64_t end, auto body) {
    const std::uint16_t* row = static_cast<const std::uint16_t*>(panel.weights) + first * panel_width;
    for (std::int64_t k = 0; k < end - first; ++k, row += panel_width) {
      prefetch_ahead<2 * panel_width>(row);
#pragma GCC unroll 4
      for (int v = 0; v < panel_vectors; ++v) body(k, v, load_floats<Type>(row, std::int64_t{v} * lanes));
    }
  }
};

template <class Code>
struct CodedWeights {
  static constexpr std::uint64_t per_word = 32 / Code::bits;

  /// The code at the low end of each word.
  INGOT_INLINE static Floats lowest(Bits words) {
#ifdef __AVX512F__
    if constexpr (Code::bits == 4) {
      const Floats values = Code::decode(Ints{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15});
      return _mm512_maskz_permutexvar_ps(0xffff, reinterpret<__m512i>(words), values);
    }
#endif
    return Code::decode(reinterpret<Ints>(words) & ((1 << Code::bits) - 1));
  }

  INGOT_INLINE static void visit(const NarrowPanel& panel, std::int64_t first, std::int64_t end, auto body) {
    const auto* codes = static_cast<const char*>(panel.weights);
    for (std::int64_t k = first, number = first / panel.group_k; k < end; ++number) {
      const Group<panel_vectors> group(panel, number);
      for (const std::int64_t stop = smaller(end, (number + 1) * panel.group_k); k < stop; ++k) {
        prefetch_ahead<1>(codes + k * (panel_width * Code::bits / 8));
        const char* words = codes + k / per_word * panel_width * 4;
        const int shift = static_cast<int>(k % per_word) * Code::bits;
#pragma GCC unroll 4
        for (int v = 0; v < panel_vectors; ++v) {
          const Floats values = lowest(load<Bits>(words + v * sizeof(Bits)) >> shift);
          body(k - first, v, (values - group.zeros[v]) * group.scales[v]);
        }
      }
    }
  }
};

template <class Weights>
void expand(const NarrowPanel& panel, std::int64_t first, std::int64_t length, float* out) {
  Weights::visit(panel, first, first + length,
                 [out](std::int64_t k, int v, Floats weights) __attribute__((always_inline)) {
                   store(out + (k * panel_vectors + v) * lanes, weights);
                 });
}

template <class Weights, int Rows = few_rows>
void multiply_few(const NarrowPanel& panel, const SliceCall& call) {
  if constexpr (Rows > 1) {
    if (call.m < Rows) return multiply_few<Weights, Rows - 1>(panel, call);
  }
  const auto* a = static_cast<const float*>(call.a);
  const std::int64_t a_stride = call.a_stride;
  Floats acc[Rows][panel_vectors];
  for_each_accumulator<Rows, panel_vectors>([&](int r, int v)
                                                __attribute__((always_inline)) { acc[r][v] = Floats{}; });
  Weights::visit(panel, call.first, call.first + call.k,
                 [&](std::int64_t k, int v, Floats weights) __attribute__((always_inline)) {
#pragma GCC unroll 4
                   for (int r = 0; r < Rows; ++r) acc[r][v] += a[r * a_stride + k] * weights;
                 });
  for_each_accumulator<Rows, panel_vectors>([&](int r, int v) __attribute__((always_inline)) {
    float* out = call.out + r * call.out_stride + std::int64_t{v} * lanes;
    store(out, call.first > 0 ? acc[r][v] + load(out) : acc[r][v]);
  });
}

template <class Weights>
constexpr NarrowRoutines routines_for = {expand<Weights>, multiply_few<Weights>};

NarrowRoutines narrow_routines(DType type) {
  switch (type) {
    case DType::f16: return routines_for<HalfWeights<DType::f16>>;
    case DType::bf16: return routines_for<HalfWeights<DType::bf16>>;
    case DType::u4: return routines_for<CodedWeights<IntegerCode<4, false>>>;
    case DType::i4: return routines_for<CodedWeights<IntegerCode<4, true>>>;
    case DType::u8: return routines_for<CodedWeights<IntegerCode<8, false>>>;
    case DType::i8: return routines_for<CodedWeights<IntegerCode<8, true>>>;
    case DType::f4e2m1: return routines_for<CodedWeights<Float4Code>>;
    case DType::f8e4m3fn: return routines_for<CodedWeights<FloatCode<4, 3, 0x7f>>>;
    case DType::f8e5m2: return routines_for<CodedWeights<FloatCode<5, 2, 0x7c>>>;
    default: return {};
  }
}

}  // namespace
}  // namespace ingot::cpu
