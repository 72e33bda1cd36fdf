// The GEMM microkernel. For each K it broadcasts one element from each of a few rows of A, and adds their
// outer product with a row of B's panel to a tile of accumulators, which never leaves the registers.
#pragma once

#include "targets/cpu/simd/vector.h"

namespace ingot::cpu {
namespace {

// The accumulators, one row of b and one element of a fill the registers: 16 of them, or 32 with AVX-512.
constexpr int panel_rows = 6;
constexpr int panel_vectors = lanes == 16 ? 4 : 2;
constexpr int panel_width = panel_vectors * lanes;
constexpr int cache_line = 64;

// Each type's multiply-add works on vectors of words.
template <class T, class V>
struct RealProduct {
  using Word = T;
  using Vector = V;
  static constexpr int elements_per_word = 1;
  INGOT_INLINE static V broadcast(const T* word) { return *word - V{}; }
  INGOT_INLINE static V add_product(V sum, V a, V b) { return sum + a * b; }
};
using FloatProduct = RealProduct<float, Floats>;
using DoubleProduct = RealProduct<double, Doubles>;

struct PairProduct {
  using Word = float;
  using Vector = Bits;
  static constexpr int elements_per_word = 2;
  INGOT_INLINE static Bits broadcast(const float* word) { return load<std::uint32_t>(word) + Bits{}; }
  INGOT_INLINE static Bits add_product(Bits sum, Bits a, Bits b) {
#ifdef __x86_64__
    Bits sums;
#ifdef __AVX2__
    asm("vpmaddwd %2, %1, %0" : "=v"(sums) : "v"(a), "v"(b));
#else
    asm("pmaddwd %2, %0" : "=x"(sums) : "0"(a), "x"(b));
#endif
    return sum + sums;
#else
    const auto high = [](Bits pair) { return reinterpret<Ints>(pair) >> 16; };
    return sum + reinterpret<Bits>(high(a) * high(b) + high(a << 16) * high(b << 16));
#endif
  }
};

#ifdef __AVX512F__
/// With VNNI, whose left operand is unsigned. Flipping a signed byte's top bit adds 128 to it.
template <std::uint32_t Flip>
struct QuadProduct {
  using Word = float;
  using Vector = Bits;
  static constexpr int elements_per_word = 4;
  INGOT_INLINE static Bits broadcast(const float* word) {
    return (load<std::uint32_t>(word) + Bits{}) ^ Flip;
  }
  INGOT_INLINE static Bits add_product(Bits sum, Bits a, Bits b) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
  }
};
#endif

/// Calls `body(row, vector)` in a loop that is unrolled, so that the arrays it indexes stay in registers.
template <int Rows, int Vectors>
INGOT_INLINE void for_each_accumulator(auto body) {
#pragma GCC unroll 6
  for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) body(r, v);
  }
}

/// Prefetches a panel into the second-level cache, at a quarter of the rate at which the present one is read.
struct Preprefetcher {
  const char* next;
  const char* end;
};

/// Computes the rows from `row` to `end_row`, `Rows` at a time.
template <class Product, int Rows, int Vectors>
[[gnu::noinline]] void multiply_rows(const MultiplyCall& call, std::int64_t row, std::int64_t end_row,
                                     Preprefetcher& prefetcher) {
  using Word = typename Product::Word;
  using Vector = typename Product::Vector;
  constexpr int length = sizeof(Vector) / sizeof(Word);
  const std::int64_t a_stride = call.a_stride / Product::elements_per_word;
  const std::int64_t words = call.k / Product::elements_per_word;
  for (; row < end_row; row += Rows) {
    // Visits this tile's vectors in an array that is laid out as the results are.
    const auto walk = [&](const void* array, std::int64_t stride, auto body) __attribute__((always_inline)) {
      Word* line = static_cast<Word*>(const_cast<void*>(array)) + row * stride;
      for_each_accumulator<Rows, Vectors>([&](int r, int v) __attribute__((always_inline)) {
        body(r, v, line + v * length);
        if (v == Vectors - 1) line += stride;
      });
    };
    const auto fetch = [](int, int v, const Word* address) __attribute__((always_inline)) {
      if (v * sizeof(Vector) % cache_line == 0) __builtin_prefetch(address);
    };
    walk(call.out, call.out_stride, fetch);
    if (call.addend != nullptr) walk(call.addend, call.addend_stride, fetch);

    Vector acc[Rows][Vectors];
    for_each_accumulator<Rows, Vectors>([&](int r, int v)
                                            __attribute__((always_inline)) { acc[r][v] = Vector{}; });
    const Word* a = static_cast<const Word*>(call.a) + row * a_stride;
    const auto* b = static_cast<const Word*>(call.b);
    const char* upcoming =
        prefetcher.next < prefetcher.end ? prefetcher.next : static_cast<const char*>(call.b);
    const Word* const end = a + words;
    prefetcher.next += words * panel_width;
    do {
      __builtin_prefetch(upcoming, 0, 2);
      for_each_accumulator<Rows, Vectors>([&](int r, int v) __attribute__((always_inline)) {
        acc[r][v] = Product::add_product(acc[r][v], Product::broadcast(a + r * a_stride),
                                         load<Vector>(b + v * length));
      });
      b += panel_vectors * length;
      upcoming += panel_width;
    } while (++a != end);

    const auto add = [&](int r, int v, const Word* term)
                         __attribute__((always_inline)) { acc[r][v] += load<Vector>(term); };
    if (call.initial != nullptr) walk(call.initial, call.initial_stride, add);
    if (call.addend != nullptr) walk(call.addend, call.addend_stride, add);
    if constexpr (__is_same(Product, FloatProduct)) {
      if (call.bounds != nullptr) {
        const Floats low = splat(call.bounds[0]);
        const Floats high = splat(call.bounds[1]);
        for_each_accumulator<Rows, Vectors>([&](int r, int v) __attribute__((always_inline)) {
          const Floats raised = low > acc[r][v] ? low : acc[r][v];
          acc[r][v] = high < raised ? high : raised;
        });
      }
    }
    walk(call.out, call.out_stride,
         [&](int r, int v, Word* out) __attribute__((always_inline)) { store(out, acc[r][v]); });
  }
}

template <class Product, int Vectors = panel_vectors>
void multiply(const MultiplyCall& call) {
  if constexpr (Vectors > 1) {
    constexpr int length = sizeof(typename Product::Vector) / sizeof(typename Product::Word);
    if (call.n < Vectors * length) return multiply<Product, Vectors - 1>(call);
  }
  const auto* upcoming = static_cast<const char*>(call.upcoming);
  Preprefetcher prefetcher{upcoming, upcoming == nullptr
                                         ? nullptr
                                         : upcoming + call.k / Product::elements_per_word * panel_width * 4};
  // A tile of under four rows would wait on its own accumulators, so tiles of five and four make up the
  // remainder.
  const std::int64_t missing = (panel_rows - call.m % panel_rows) % panel_rows;
  const std::int64_t fives = missing % 2 * 5;
  const std::int64_t fours = missing / 2 * 4;
  const std::int64_t sixes = call.m - fives - fours;
  if (sixes < 0) {
    multiply_rows<Product, 2, Vectors>(call, 0, call.m / 2 * 2, prefetcher);
    return multiply_rows<Product, 1, Vectors>(call, call.m / 2 * 2, call.m, prefetcher);
  }
  multiply_rows<Product, panel_rows, Vectors>(call, 0, sixes, prefetcher);
  if (fives > 0) multiply_rows<Product, 5, Vectors>(call, sixes, sixes + fives, prefetcher);
  if (fours > 0) multiply_rows<Product, 4, Vectors>(call, sixes + fives, call.m, prefetcher);
}

#ifdef __AVX512F__
/// Takes the left operand as 128 larger than it is, and subtracts what that adds to each column.
void multiply_signed_quads(const MultiplyCall& call) {
  using Product = QuadProduct<0x80808080>;
  Bits excess[panel_vectors] = {};
  const auto* b = static_cast<const std::uint8_t*>(call.b);
  for (std::int64_t k = 0; k < call.k; k += 4, b += sizeof excess) {
    for_each_accumulator<1, panel_vectors>([&](int, int v) __attribute__((always_inline)) {
      excess[v] = Product::add_product(excess[v], 0x80808080 + Bits{}, load<Bits>(b + v * sizeof(Bits)));
    });
  }
  for (Bits& sums : excess) sums = -sums;
  MultiplyCall corrected = call;
  corrected.addend = excess;
  multiply<Product>(corrected);
}
#endif

}  // namespace
}  // namespace ingot::cpu
