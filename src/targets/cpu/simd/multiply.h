#pragma once

#include "targets/cpu/simd/vector.h"

namespace ingot::cpu {
namespace {

// The sums, one row of b and one element of a fill the registers: 16 of them, or 32 with AVX-512.
constexpr int panel_rows = 6;
constexpr int panel_vectors = lanes == 16 ? 4 : 2;
constexpr int panel_width = panel_vectors * lanes;
constexpr int cache_line = 64;

// The two kinds of product both work on words of 32 bits.
struct FloatProduct {
  using Vector = Floats;
  static constexpr int elements_per_word = 1;
  INGOT_INLINE static Floats broadcast(const float* word) { return splat(*word); }
  INGOT_INLINE static Floats multiply(Floats a, Floats b) { return a * b; }
};

struct PairProduct {
  using Vector = Bits;
  static constexpr int elements_per_word = 2;
  INGOT_INLINE static Bits broadcast(const float* word) { return load<std::uint32_t>(word) + Bits{}; }
  INGOT_INLINE static Bits multiply(Bits a, Bits b) {
#ifdef __x86_64__
    Bits sums;
#ifdef __AVX2__
    asm("vpmaddwd %2, %1, %0" : "=v"(sums) : "v"(a), "v"(b));
#else
    asm("pmaddwd %2, %0" : "=x"(sums) : "0"(a), "x"(b));
#endif
    return sums;
#else
    const auto high = [](Bits pair) { return reinterpret<Ints>(pair) >> 16; };
    return reinterpret<Bits>(high(a) * high(b) + high(a << 16) * high(b << 16));
#endif
  }
};

/// Calls `body(row, vector)` in a loop that is unrolled, so that the arrays it indexes stay in registers.
template <int Rows, int Vectors>
INGOT_INLINE void for_each_sum(auto body) {
#pragma GCC unroll 6
  for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) body(r, v);
  }
}

/// Computes `Rows` rows from `row` on. Returns how far it has fetched the upcoming panel.
template <class Product, int Rows, int Vectors>
[[gnu::noinline]] const char* multiply_rows(const MultiplyCall& call, std::int64_t row,
                                            const char* upcoming) {
  using Vector = typename Product::Vector;
  const std::int64_t a_stride = call.a_stride / Product::elements_per_word;
  const std::int64_t b_stride = call.b_stride;
  const float* a = static_cast<const float*>(call.a) + row * a_stride;
  const float* const end = a + call.depth / Product::elements_per_word;
  const auto* b = static_cast<const float*>(call.b);
  float* out = static_cast<float*>(call.out) + row * call.out_stride;

  Vector sums[Rows][Vectors];
  for_each_sum<Rows, Vectors>([&](int r, int v) __attribute__((always_inline)) {
    sums[r][v] = Vector{};
    if (v * sizeof(Vector) % cache_line != 0) return;
    __builtin_prefetch(out + r * call.out_stride + v * lanes);
    if (call.addend != nullptr) __builtin_prefetch(call.addend + (row + r) * call.addend_stride + v * lanes);
  });
  const auto step = [&]() __attribute__((always_inline)) {
    for_each_sum<Rows, Vectors>([&](int r, int v) __attribute__((always_inline)) {
      sums[r][v] += Product::multiply(Product::broadcast(a + r * a_stride), load<Vector>(b + v * lanes));
    });
    ++a;
    b += b_stride;
  };
  while (end - a >= 4) {
    // A quarter of the rate at which b is read, so that four calls fetch a panel.
    for (int line = 0; line < panel_width * 4; line += cache_line) __builtin_prefetch(upcoming + line, 0, 2);
    upcoming += panel_width * 4;
    step();
    step();
    step();
    step();
  }
  while (a < end) step();

  const auto add = [&](const void* terms, std::int64_t stride) __attribute__((always_inline)) {
    if (terms == nullptr) return;
    for_each_sum<Rows, Vectors>([&](int r, int v) __attribute__((always_inline)) {
      sums[r][v] += load<Vector>(static_cast<const float*>(terms) + (row + r) * stride + v * lanes);
    });
  };
  add(call.initial, call.initial_stride);
  if constexpr (Product::elements_per_word == 1) {
    add(call.addend, call.addend_stride);
    if (call.bounds != nullptr) {
      const Floats low = splat(call.bounds[0]);
      const Floats high = splat(call.bounds[1]);
      for_each_sum<Rows, Vectors>([&](int r, int v) __attribute__((always_inline)) {
        const Floats raised = low > sums[r][v] ? low : sums[r][v];
        sums[r][v] = high < raised ? high : raised;
      });
    }
  }
  const std::int64_t out_stride = call.out_stride;
  for_each_sum<Rows, Vectors>([&](int r, int v) __attribute__((always_inline)) {
    store(out + r * out_stride + v * lanes, sums[r][v]);
  });
  return upcoming;
}

template <class Product, int Vectors = panel_vectors>
void multiply(const MultiplyCall& call) {
  if constexpr (Vectors > 1) {
    if (call.columns < Vectors * lanes) return multiply<Product, Vectors - 1>(call);
  }
  // Only a whole panel earns every height: the others take six rows, or else one.
  constexpr bool whole = Vectors == panel_vectors && Product::elements_per_word == 1;
  const auto* first = static_cast<const char*>(call.upcoming != nullptr ? call.upcoming : call.b);
  const char* upcoming = first;
  for (std::int64_t row = 0; row < call.rows;) {
    if (upcoming - first >= call.depth * panel_width * 4 / Product::elements_per_word) upcoming = first;
    const std::int64_t left = call.rows - row;
    // A last call for a row or two would wait on its own sums, so the last two calls share what is left.
    const std::int64_t rows = whole && left > panel_rows && left < panel_rows + 4 ? left / 2
                              : left >= panel_rows                                ? panel_rows
                              : whole                                             ? left
                                                                                  : 1;
    switch (rows) {
      case 6: upcoming = multiply_rows<Product, 6, Vectors>(call, row, upcoming); break;
      case 5: upcoming = multiply_rows<Product, whole ? 5 : 1, Vectors>(call, row, upcoming); break;
      case 4: upcoming = multiply_rows<Product, whole ? 4 : 1, Vectors>(call, row, upcoming); break;
      case 3: upcoming = multiply_rows<Product, whole ? 3 : 1, Vectors>(call, row, upcoming); break;
      case 2: upcoming = multiply_rows<Product, whole ? 2 : 1, Vectors>(call, row, upcoming); break;
      default: upcoming = multiply_rows<Product, 1, Vectors>(call, row, upcoming);
    }
    row += rows;
  }
}

void expand_nibbles(const std::uint8_t* codes, std::int64_t pairs, const float* scales, const float* zeros,
                    float* out) {
  for (std::int64_t pair = 0; pair < pairs; ++pair, codes += panel_width, out += 2 * panel_width) {
#pragma omp simd
    for (int i = 0; i < panel_width; ++i) {
      const std::int32_t code = codes[i];
      out[i] = (static_cast<float>(code & 15) - zeros[i]) * scales[i];
      out[panel_width + i] = (static_cast<float>(code >> 4) - zeros[i]) * scales[i];
    }
  }
}

}  // namespace
}  // namespace ingot::cpu
