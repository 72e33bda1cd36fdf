// Products of int8 activations by codes of 4 or 8 bits. A lane is a column, so no sum crosses lanes. Each
// block of activations gives exact integer sums, which its scale turns into floats. A group's scale and zero
// point come last: sum(a * (code - zero)) * scale == (sum(a * code) - zero * sum(a)) * scale.
#pragma once

#include <cstdint>

#include "targets/cpu/simd/codes.h"

namespace ingot::cpu {
namespace {

constexpr int strip_vectors = 2;
constexpr int strip_width = strip_vectors * lanes;
/// Each row has integer sums and float ones in registers.
constexpr int strip_rows = lanes == 16 ? 6 : 4;

void round_row(const float* x, std::int64_t blocks, std::int64_t blocks_per_group, bool for_nibbles,
               RoundedBlock* out) {
  constexpr int vectors = RoundedBlock::size / lanes;
  // The reciprocal of a smaller scale would overflow.
  constexpr float least = 0x1p-120F;
  float group_sum = 0;
  for (std::int64_t left = blocks_per_group; blocks > 0; --blocks, ++out, x += RoundedBlock::size) {
    // As integers, magnitudes keep their order, and NaN is above them all.
    const auto larger_bits = [](auto a, auto b) { return a > b ? a : b; };
    Ints top = {};
#pragma GCC unroll 8
    for (std::int64_t v = 0; v < vectors; ++v)
      top = larger_bits(top, reinterpret<Ints>(magnitude(load(x + v * lanes))));
    const auto largest = reinterpret<float>(fold_lanes(top, larger_bits));
    const float factor = largest < least ? 0 : 127 / largest;
    std::uint8_t bytes[RoundedBlock::size];
    Floats sum = {};
#pragma GCC unroll 8
    for (std::int64_t v = 0; v < vectors; ++v) {
      // The sum has the nearest integer at the low end of its mantissa.
      const Floats shifted = load(x + v * lanes) * factor + 0x1.8p23F;
      store_low_bytes(bytes + v * lanes, reinterpret<Bits>(shifted));
      sum += shifted - 0x1.8p23F;
    }
#pragma GCC unroll 2
    for (int i = 0; i < RoundedBlock::size; i += 16) {
      auto run = load<Vector<std::uint8_t, 16>>(bytes + i);
      if (for_nibbles)
        run = __builtin_shufflevector(run, run, 0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15);
      store(out->values + i, run);
    }
    out->scale = largest * (1.0F / 127);
    group_sum += out->scale * fold_lanes(sum, [](auto a, auto b) { return a + b; });
    const bool ends_group = --left == 0 || blocks == 1;
    out->group_sum = ends_group ? group_sum : 0;
    if (!ends_group) continue;
    group_sum = 0;
    left = blocks_per_group;
  }
}

// A Dot adds to each lane the products of its four unsigned bytes by four signed ones. `add_small` does that
// twice, for unsigned bytes under 32.

struct PlainDot {
  INGOT_INLINE static Bits add(Bits sum, Bits codes, Bits a) {
    using Shorts = Vector<std::int16_t, 2 * lanes>;
    const auto high = [](Bits pairs) { return reinterpret<Bits>(reinterpret<Shorts>(pairs) >> 8); };
    sum = PairProduct::add_product(sum, codes & 0x00ff00ffU, high(a << 8));
    return PairProduct::add_product(sum, codes >> 8 & 0x00ff00ffU, high(a));
  }
  INGOT_INLINE static Bits add_small(Bits sum, Bits low, Bits low_a, Bits high, Bits high_a) {
#ifdef __AVX2__
    using Shorts = Vector<std::int16_t, 2 * lanes>;
    const auto pairs = [](Bits codes, Bits a) {
      Shorts sums;
      asm("vpmaddubsw %2, %1, %0" : "=v"(sums) : "v"(codes), "v"(a));
      return sums;
    };
    return PairProduct::add_product(sum, reinterpret<Bits>(pairs(low, low_a) + pairs(high, high_a)),
                                    0x00010001U + Bits{});
#else
    return add(add(sum, low, low_a), high, high_a);
#endif
  }
};

#ifdef __AVX2__
struct VnniDot {
  INGOT_INLINE static Bits add(Bits sum, Bits codes, Bits a) {
#ifdef __AVX512F__
    return QuadProduct<0>::add_product(sum, codes, a);
#else
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(codes), "x"(a));
    return sum;
#endif
  }
  INGOT_INLINE static Bits add_small(Bits sum, Bits low, Bits low_a, Bits high, Bits high_a) {
    return add(add(sum, low, low_a), high, high_a);
  }
};
#endif

// Each of the next two makes unsigned bytes, `gain * value + offset`, of bytes that hold one code each.

template <int CodeBits, bool IsSigned>
struct UnsignedIntegers {
  static constexpr int bits = CodeBits;
  static constexpr float gain = 1;
  static constexpr std::uint32_t offset = IsSigned ? 1 << (bits - 1) : 0;
  INGOT_INLINE static Bits of(Bits codes) { return codes ^ (offset * 0x01010101U); }
};

/// Twice a float of 4 bits is 0, 1, 2, 3, 4, 6, 8 or 12, with a sign.
struct UnsignedFloat4 {
  static constexpr int bits = 4;
  static constexpr float gain = 2;
  static constexpr std::uint32_t offset = 12;
  INGOT_INLINE static Bits of(Bits codes) {
#ifdef __AVX2__
    constexpr std::uint32_t table[] = {0x0f0e0d0c, 0x18141210, 0x090a0b0c, 0x00040608};
    Bits tables;
#pragma GCC unroll 16
    for (int i = 0; i < lanes; ++i) tables[i] = table[i % 4];
    asm("vpshufb %0, %1, %0" : "+v"(codes) : "v"(tables));
    return codes;
#else
    const auto code = reinterpret<Vector<std::int8_t, 4 * lanes>>(codes);
    const auto size = code & 7;
    const auto twice = size + ((size > 4) & (size - 4)) + ((size == 7) & 2);
    return reinterpret<Bits>((code > 7 ? -twice : twice) + 12);
#endif
  }
};

/// Adds the products of one block of each row to `sums`.
template <class Dot, class Code, int Rows>
INGOT_INLINE void add_block(const RoundedBlock* a, std::int64_t a_stride, const Bits* words,
                            Floats (&sums)[Rows][strip_vectors]) {
  constexpr int per_word = 32 / Code::bits;
  Bits dots[Rows][strip_vectors];
  for_each_accumulator<Rows, strip_vectors>([&](int r, int v)
                                                __attribute__((always_inline)) { dots[r][v] = Bits{}; });
  const auto quad = [&](int r, int k) __attribute__((always_inline)) {
    return load<std::uint32_t>(a[r * a_stride].values + k) + Bits{};
  };
#pragma GCC unroll 8
  for (int k = 0; k < RoundedBlock::size; k += per_word, words += strip_vectors) {
    for_each_accumulator<Rows, strip_vectors>([&](int r, int v) __attribute__((always_inline)) {
      const Bits codes = words[v];
      if constexpr (Code::bits == 8) {
        dots[r][v] = Dot::add(dots[r][v], Code::of(codes), quad(r, k));
      } else {
        constexpr std::uint32_t nibbles = 0x0f0f0f0f;
        dots[r][v] = Dot::add_small(dots[r][v], Code::of(codes & nibbles), quad(r, k),
                                    Code::of(codes >> 4 & nibbles), quad(r, k + 4));
      }
    });
  }
  for_each_accumulator<Rows, strip_vectors>([&](int r, int v) __attribute__((always_inline)) {
    sums[r][v] += to_float(reinterpret<Ints>(dots[r][v])) * a[r * a_stride].scale;
  });
}

template <class Dot, class Code, int Rows>
[[gnu::noinline]] void multiply_strip(const NarrowPanel& panel, const SliceCall& call, std::int64_t row) {
  constexpr std::int64_t block_vectors = Code::bits * strip_vectors;
  const std::int64_t a_stride = call.a_stride / std::int64_t{sizeof(RoundedBlock)};
  const RoundedBlock* a = static_cast<const RoundedBlock*>(call.a) + row * a_stride;
  const Bits* words =
      static_cast<const Bits*>(panel.weights) + call.first / RoundedBlock::size * block_vectors;
  float* const first_out = call.out + row * call.out_stride;
  const std::int64_t out_stride = call.out_stride;
  if (call.first == 0) {
    for_each_accumulator<Rows, strip_vectors>([&](int r, std::int64_t v) __attribute__((always_inline)) {
      store(first_out + r * out_stride + v * lanes, Floats{});
    });
  }
  const std::int64_t end = call.first + call.k;
  for (std::int64_t k = call.first, number = k / panel.group_k; k < end; ++number) {
    Floats sums[Rows][strip_vectors];
    for_each_accumulator<Rows, strip_vectors>([&](int r, int v)
                                                  __attribute__((always_inline)) { sums[r][v] = Floats{}; });
    const std::int64_t stop = smaller(end, (number + 1) * panel.group_k);
    for (; k < stop; k += RoundedBlock::size, ++a, words += block_vectors) {
      prefetch_ahead<block_vectors * sizeof(Bits)>(words);
      add_block<Dot, Code>(a, a_stride, words, sums);
    }
    const Group<strip_vectors> group(panel, number);
    for_each_accumulator<Rows, strip_vectors>([&](int r, std::int64_t v) __attribute__((always_inline)) {
      const Floats zeros = group.zeros[v] * Code::gain + float{Code::offset};
      const Floats centred = sums[r][v] - zeros * a[r * a_stride - 1].group_sum;
      float* out = first_out + r * out_stride + v * lanes;
      store(out, load(out) + centred * (group.scales[v] / Code::gain));
    });
  }
}

template <class Dot, class Code>
void multiply_rounded(const NarrowPanel& panel, const SliceCall& call) {
  std::int64_t row = 0;
  for (; row + strip_rows <= call.m; row += strip_rows)
    multiply_strip<Dot, Code, strip_rows>(panel, call, row);
  for (; row + 4 <= call.m; row += 4) multiply_strip<Dot, Code, 4>(panel, call, row);
  for (; row + 2 <= call.m; row += 2) multiply_strip<Dot, Code, 2>(panel, call, row);
  if (row < call.m) multiply_strip<Dot, Code, 1>(panel, call, row);
}

template <class Dot>
SliceRoutine rounded_routine(DType code) {
  switch (code) {
    case DType::u4: return multiply_rounded<Dot, UnsignedIntegers<4, false>>;
    case DType::i4: return multiply_rounded<Dot, UnsignedIntegers<4, true>>;
    case DType::u8: return multiply_rounded<Dot, UnsignedIntegers<8, false>>;
    case DType::i8: return multiply_rounded<Dot, UnsignedIntegers<8, true>>;
    case DType::f4e2m1: return multiply_rounded<Dot, UnsignedFloat4>;
    default: return nullptr;
  }
}

}  // namespace
}  // namespace ingot::cpu
