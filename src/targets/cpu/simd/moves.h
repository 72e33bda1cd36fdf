#pragma once

#include <utility>

#include "targets/cpu/simd/maps.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

// Routines that rearrange 32-bit elements, at any alignment, and keep their bits.
namespace ingot::cpu {
namespace {

using Word [[gnu::may_alias, gnu::aligned(1)]] = std::uint32_t;

/// Alternates the elements of a and b, from number `First` on.
template <int First, class V, int... I>
INGOT_INLINE V zip(V a, V b, std::integer_sequence<int, I...>) {
  return __builtin_shufflevector(a, b, (First + I / 2 + I % 2 * int{sizeof...(I)})...);
}

/// Each round of zips rotates the bits of an element's number by one place.
template <int Side>
INGOT_INLINE void transpose_square(const Word* in, std::int64_t in_stride, Word* out,
                                   std::int64_t out_stride) {
  using Line = Vector<std::uint32_t, Side>;
  constexpr std::make_integer_sequence<int, Side> each;
  Line lines[Side];
#pragma GCC unroll 16
  for (int i = 0; i < Side; ++i, in += in_stride) lines[i] = load<Line>(in);
#pragma GCC unroll 4
  for (int round = 1; round < Side; round *= 2) {
    Line zipped[Side];
#pragma GCC unroll 8
    for (int i = 0; i < Side / 2; ++i) {
      zipped[2 * i] = zip<0>(lines[i], lines[i + Side / 2], each);
      zipped[2 * i + 1] = zip<Side / 2>(lines[i], lines[i + Side / 2], each);
    }
#pragma GCC unroll 16
    for (int i = 0; i < Side; ++i) lines[i] = zipped[i];
  }
#pragma GCC unroll 16
  for (int i = 0; i < Side; ++i, out += out_stride) store(out, lines[i]);
}

/// Between `Count` long lines, and one line in which their elements alternate.
template <int Count, bool Joins>
void alternate(Word* lines, std::int64_t stride, Word* joined, std::int64_t length) {
#pragma omp simd
  for (std::int64_t i = 0; i < length; ++i) {
#pragma GCC unroll 3
    for (int line = 0; line < Count; ++line) {
      if constexpr (Joins) {
        joined[Count * i + line] = lines[line * stride + i];
      } else {
        lines[line * stride + i] = joined[Count * i + line];
      }
    }
  }
}

/// In the largest squares that fit. The last of a row or a column may overlap the one before it.
template <int Side = lanes>
void transpose_words(const MapCall& call) {
  auto* in = static_cast<Word*>(call.in[0].data);
  auto* out = static_cast<Word*>(call.out.data);
  const std::int64_t in_stride = call.in[0].stride;
  const std::int64_t out_stride = call.out.stride;
  const std::int64_t rows = call.rows;
  const std::int64_t columns = call.columns;
  if constexpr (Side >= 4) {
    if (rows < Side || columns < Side) return transpose_words<Side / 2>(call);
    for_each_vector<Side>(rows, [&](std::int64_t row) {
      for_each_vector<Side>(columns, [&](std::int64_t column) {
        transpose_square<Side>(in + column * in_stride + row, in_stride, out + row * out_stride + column,
                               out_stride);
      });
    });
  } else if (out_stride == columns && (columns == 2 || columns == 3)) {
    (columns == 2 ? alternate<2, true> : alternate<3, true>)(in, in_stride, out, rows);
  } else if (in_stride == rows && (rows == 2 || rows == 3)) {
    (rows == 2 ? alternate<2, false> : alternate<3, false>)(out, out_stride, in, columns);
  } else {
    for (std::int64_t row = 0; row < rows; ++row) {
      for (std::int64_t i = 0; i < columns; ++i) out[row * out_stride + i] = in[i * in_stride + row];
    }
  }
}

#ifdef __AVX2__
/// Reads only the first `count` words, which the offsets must stay within.
INGOT_INLINE Ints pick(const Word* words, int count, Ints offsets) {
#ifdef __AVX512F__
  return reinterpret<Ints>(_mm512_maskz_permutexvar_epi32(
      0xffff, reinterpret<__m512i>(offsets), _mm512_maskz_loadu_epi32((1U << count) - 1, words)));
#else
  const auto wanted = reinterpret<__m256i>(Ints{0, 1, 2, 3, 4, 5, 6, 7} < count);
  return reinterpret<Ints>(_mm256_permutevar8x32_epi32(
      _mm256_maskload_epi32(reinterpret_cast<const int*>(words), wanted), reinterpret<__m256i>(offsets)));
#endif
}

/// Gathers one vector of each row, if its indices are close enough together for a permutation to serve.
INGOT_INLINE bool gather_neighbours(const MapCall& call, std::int64_t column) {
  const auto* indices = static_cast<const std::int64_t*>(call.in[1].data) + column;
  using Longs = Vector<std::uint64_t, lanes>;
  Longs distances;
  __builtin_memcpy(&distances, indices, sizeof distances);
  distances += static_cast<std::uint64_t>(lanes - indices[0]);
  const Ints shifted = __builtin_convertvector(distances, Ints);
  if (any(__builtin_convertvector(distances >> 32, Ints) | (shifted & -2 * lanes))) return false;
  const int least = fold_lanes(shifted, [](auto a, auto b) { return a < b ? a : b; });
  const int span = fold_lanes(shifted, [](auto a, auto b) { return a < b ? b : a; }) - least;
  if (span >= lanes) return false;
  const std::int64_t first = indices[0] - lanes + least;
  const Ints order = shifted - least;
  const Word* in = static_cast<const Word*>(call.in[0].data) + first;
  Word* out = static_cast<Word*>(call.out.data) + column;
  const std::int64_t in_stride = call.in[0].stride;
  const std::int64_t out_stride = call.out.stride;
  for (std::int64_t row = 0, rows = call.rows; row < rows; ++row)
    store(out + row * out_stride, pick(in + row * in_stride, span + 1, order));
  return true;
}
#endif

/// Takes the columns from `first` to before `end`. Finishing a row before the next keeps it in the cache.
INGOT_INLINE void gather_singly(const MapCall& call, std::int64_t first, std::int64_t end) {
  const auto* indices = static_cast<const std::int64_t*>(call.in[1].data);
  for (std::int64_t row = 0; first < end && row < call.rows; ++row) {
    const Word* in = static_cast<const Word*>(call.in[0].data) + row * call.in[0].stride;
    Word* out = static_cast<Word*>(call.out.data) + row * call.out.stride;
#pragma GCC unroll 8
    for (std::int64_t i = first; i < end; ++i) out[i] = in[indices[i]];
  }
}

void gather_words(const MapCall& call) {
  std::int64_t done = 0;
#ifdef __AVX2__
  if (call.columns >= lanes) {
    for_each_vector(call.columns, [&](std::int64_t column) {
      if (!gather_neighbours(call, column)) return;
      gather_singly(call, done, column);
      done = column + lanes;
    });
  }
#endif
  gather_singly(call, done, call.columns);
}

}  // namespace
}  // namespace ingot::cpu
