#pragma once

#include "targets/cpu/simd/vector.h"

// Between float32 and the 16-bit floats. The baseline has nothing to add to `convert_elements`.
#ifdef __AVX2__
#include <immintrin.h>

namespace ingot::cpu {
namespace {

#ifdef __AVX512F__
using Halves = __m256i;
INGOT_INLINE Floats from_halves(Halves x) { return _mm512_maskz_cvtph_ps(0xffff, x); }
INGOT_INLINE Halves to_halves(Floats x) {
  return _mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT);
}
INGOT_INLINE Bits widened(Halves x) { return reinterpret<Bits>(_mm512_maskz_cvtepu16_epi32(0xffff, x)); }
INGOT_INLINE Halves narrowed(Bits x) { return _mm512_maskz_cvtepi32_epi16(0xffff, reinterpret<__m512i>(x)); }
#else
using Halves = __m128i;
INGOT_INLINE Floats from_halves(Halves x) { return _mm256_cvtph_ps(x); }
INGOT_INLINE Halves to_halves(Floats x) { return _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
INGOT_INLINE Bits widened(Halves x) { return reinterpret<Bits>(_mm256_cvtepu16_epi32(x)); }
INGOT_INLINE Halves narrowed(Bits x) {
  const auto words = reinterpret<__m256i>(x);
  return _mm_packus_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
}
#endif

INGOT_INLINE Floats from_bfloats(Halves x) { return reinterpret<Floats>(widened(x) << 16); }

INGOT_INLINE Halves to_bfloats(Floats x) {
  const Bits bits = reinterpret<Bits>(x);
  const Bits nearest = bits + 0x7fffU + ((bits >> 16) & 1U);
  return narrowed((x == x ? nearest : bits | 0x400000U) >> 16);  // NOLINT(misc-redundant-expression)
}

template <class From, auto Step>
void convert_run(const void* source, void* destination, std::int64_t count) {
  using To = decltype(Step(From{}));
  constexpr std::int64_t from_size = sizeof(From) / lanes;
  constexpr std::int64_t to_size = sizeof(To) / lanes;
  if (count < lanes) {
    From in{};
    __builtin_memcpy(&in, source, count * from_size);
    const To out = Step(in);
    __builtin_memcpy(destination, &out, count * to_size);
    return;
  }
  for_each_vector(count, [&](std::int64_t i) {
    store(static_cast<char*>(destination) + i * to_size,
          Step(load<From>(static_cast<const char*>(source) + i * from_size)));
  });
}

}  // namespace
}  // namespace ingot::cpu
#endif

namespace ingot::cpu {
namespace {

Conversion conversion([[maybe_unused]] DType from, [[maybe_unused]] DType to) {
#ifdef __AVX2__
  if (from == DType::f32 && to == DType::f16) return convert_run<Floats, to_halves>;
  if (from == DType::f32 && to == DType::bf16) return convert_run<Floats, to_bfloats>;
  if (from == DType::f16 && to == DType::f32) return convert_run<Halves, from_halves>;
  if (from == DType::bf16 && to == DType::f32) return convert_run<Halves, from_bfloats>;
#endif
  return nullptr;
}

}  // namespace
}  // namespace ingot::cpu
