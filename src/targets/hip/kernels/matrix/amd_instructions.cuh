// The MFMA (CDNA) and WMMA (RDNA) instructions of AMD's matrix cores, behind one function. The simulator runs
// this same text, over its models of the builtins.
//
// Each has M = N = 16. A wave is groups of 16 lanes, and lane l of a group brings row l of A and column l of
// B, and holds accumulators of column l. The groups divide the accumulators' rows, and K. Both operands order
// K alike, so callers may fill it in any order that is the same for both.
#pragma once

#include "kernels/prelude.cuh"
#if defined(INGOT_SIMULATED)
#include "kernels/amd_models.cuh"
#endif

namespace amd {

constexpr int groups = wave_size / 16;
constexpr int lane_accumulators = 16 / groups;

#if INGOT_RDNA == 3
/// Every group brings the whole of K, and the accumulators' rows alternate between the groups.
constexpr bool groups_repeat = true;
#else
/// Each group brings a part of K, and gets adjacent rows of the accumulators.
constexpr bool groups_repeat = false;
#endif

INGOT_DEVICE int group() { return static_cast<unsigned>(lane_id()) / 16; }
INGOT_DEVICE int member() { return static_cast<unsigned>(lane_id()) % 16; }

/// The instruction's row of this lane's accumulator number `i`.
INGOT_DEVICE int accumulator_row(int i) {
  return groups_repeat ? groups * i + group() : lane_accumulators * group() + i;
}

/// Reduces one value from each group's lane `member()`.
template <class Join>
INGOT_DEVICE float across_groups(float value, Join join) {
  INGOT_UNROLL
  for (int mask = 16; mask < wave_size; mask *= 2) value = join(value, shuffle_xor(value, mask));
  return value;
}

/// A lane's share of one step of K, which may take several instructions.
template <int word_count>
struct Operand {
  unsigned words[word_count];
};

#if defined(INGOT_CDNA)
constexpr bool takes_unsigned_bytes = false;
#else
constexpr bool takes_unsigned_bytes = true;
#endif

#if INGOT_CDNA == 3
using E4m3 = f8e4m3fnuz;
using E5m2 = f8e5m2fnuz;
#else
using E4m3 = f8e4m3fn;
using E5m2 = f8e5m2;
#endif

#if INGOT_CDNA >= 4
/// Only f8f6f4, which takes 32 bytes from a lane, multiplies 8-bit floats at the full rate.
template <class T>
using OperandOf = Operand<is_same<T, E4m3> || is_same<T, E5m2> ? 8 : 4>;
#else
template <class T>
using OperandOf = Operand<groups_repeat ? 8 : 4>;
#endif

#if defined(INGOT_SIMULATED)
using Half = short;
using Bfloat = short;
#else
using Half = _Float16;
using Bfloat = __bf16;
#endif

template <class T, int n>
struct RegistersOf {
  typedef T Type __attribute__((vector_size(sizeof(T) * n)));
};
template <class T, int n>
using Registers = typename RegistersOf<T, n>::Type;

/// Runs `instruction` on each Piece of the operands.
template <class Piece, class Accumulator, class Operand, class Instruction>
INGOT_DEVICE void by_pieces(Accumulator (&acc)[lane_accumulators], const Operand& a, const Operand& b,
                            Instruction instruction) {
  constexpr int words = sizeof(Piece) / 4;
  Registers<Accumulator, lane_accumulators> total;
  INGOT_UNROLL
  for (int i = 0; i < lane_accumulators; ++i) total[i] = acc[i];
  INGOT_UNROLL
  for (int first = 0; first < sizeof(Operand) / 4; first += words) {
    Registers<unsigned, words> x;
    Registers<unsigned, words> y;
    INGOT_UNROLL
    for (int i = 0; i < words; ++i) {
      x[i] = a.words[first + i];
      y[i] = b.words[first + i];
    }
    total = instruction(bit_cast<Piece>(x), bit_cast<Piece>(y), total);
  }
  INGOT_UNROLL
  for (int i = 0; i < lane_accumulators; ++i) acc[i] = total[i];
}

#define INGOT_WHERE(condition, call, ...)                                               \
  if constexpr (condition) {                                                            \
    by_pieces<__VA_ARGS__>(acc, a, b, [](auto x, auto y, auto total) { return call; }); \
  } else
#define INGOT_MFMA(T, name, ...)                                                                    \
  INGOT_WHERE((is_same<A, T> && is_same<B, T>), __builtin_amdgcn_mfma_##name(x, y, total, 0, 0, 0), \
              __VA_ARGS__)
#define INGOT_WMMA(T, name, ...) \
  INGOT_WHERE((is_same<A, T> && is_same<B, T>), __builtin_amdgcn_wmma_##name(x, y, total), __VA_ARGS__)
// The formats are 0 for E4M3 and 1 for E5M2. Scales that are the constant 0 select the form without scales.
#define INGOT_F8F6F4(T, format)                                                                          \
  INGOT_WHERE((is_same<A, T> && is_same<B, T>),                                                          \
              __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(x, y, total, format, format, 0, 0, 0, 0), \
              Registers<int, 8>)
// The flags say whether each operand is signed, and that accumulators wrap.
#define INGOT_WMMA_BYTES(name, ...)                                                               \
  INGOT_WHERE((is_same<Accumulator, int>),                                                        \
              (__builtin_amdgcn_wmma_##name(is_same<A, i8>, x, is_same<B, i8>, y, total, false)), \
              __VA_ARGS__)

/// Adds the product of `a`, whose elements are A, and `b`.
template <class A, class B, class Accumulator>
INGOT_DEVICE void multiply(Accumulator (&acc)[lane_accumulators], const OperandOf<A>& a,
                           const OperandOf<B>& b) {
  // clang-format off
#if defined(INGOT_CDNA)
  INGOT_MFMA(f32, f32_16x16x4f32, float)
#endif
#if INGOT_CDNA == 1
  INGOT_MFMA(f16, f32_16x16x16f16, Registers<Half, 4>)
  INGOT_MFMA(bf16, f32_16x16x8bf16, Registers<short, 2>)
#elif INGOT_CDNA == 2 || INGOT_CDNA == 3
  INGOT_MFMA(f16, f32_16x16x16f16, Registers<Half, 4>)
  INGOT_MFMA(bf16, f32_16x16x16bf16_1k, Registers<short, 4>)
#endif
#if INGOT_CDNA == 1 || INGOT_CDNA == 2
  INGOT_MFMA(i8, i32_16x16x16i8, int)
#elif INGOT_CDNA == 3
  INGOT_MFMA(E4m3, f32_16x16x32_fp8_fp8, long)
  INGOT_MFMA(E5m2, f32_16x16x32_bf8_bf8, long)
  INGOT_MFMA(i8, i32_16x16x32_i8, long)
#elif INGOT_CDNA == 4
  INGOT_MFMA(f16, f32_16x16x32_f16, Registers<Half, 8>)
  INGOT_MFMA(bf16, f32_16x16x32_bf16, Registers<Bfloat, 8>)
  INGOT_F8F6F4(E4m3, 0)
  INGOT_F8F6F4(E5m2, 1)
  INGOT_MFMA(i8, i32_16x16x64_i8, Registers<int, 4>)
#elif INGOT_RDNA == 3
  INGOT_WMMA(f16, f32_16x16x16_f16_w32, Registers<Half, 16>)
  INGOT_WMMA(bf16, f32_16x16x16_bf16_w32, Registers<short, 16>)
  INGOT_WMMA_BYTES(i32_16x16x16_iu8_w32, Registers<int, 4>)
#elif INGOT_RDNA == 4
  INGOT_WMMA(f16, f32_16x16x16_f16_w32_gfx12, Registers<Half, 8>)
  INGOT_WMMA(bf16, f32_16x16x16_bf16_w32_gfx12, Registers<short, 8>)
  INGOT_WMMA(E4m3, f32_16x16x16_fp8_fp8_w32_gfx12, Registers<int, 2>)
  INGOT_WMMA(E5m2, f32_16x16x16_bf8_bf8_w32_gfx12, Registers<int, 2>)
  INGOT_WMMA_BYTES(i32_16x16x16_iu8_w32_gfx12, Registers<int, 2>)
#endif
  static_assert(sizeof(A) == 0, "the chip has no matrix instruction for these types");
  // clang-format on
}

#undef INGOT_WHERE
#undef INGOT_MFMA
#undef INGOT_WMMA
#undef INGOT_WMMA_BYTES
#undef INGOT_F8F6F4

/// Stops the compiler from moving instructions past this point, such as loads into registers of their own.
INGOT_DEVICE void keep_order() {
#if defined(__HIP__)
  __builtin_amdgcn_sched_barrier(0);
#endif
}

/// Asks the compiler to spread a tile's copies, and their arithmetic, among `count` matrix instructions.
template <int count>
INGOT_DEVICE void interleave_with_copies() {
#if defined(__HIP__)
  enum Kind { arithmetic = 0x2, matrix = 0x8, global_load = 0x20, shared_store = 0x200 };
  INGOT_UNROLL
  for (int i = 0; i < count; ++i) {
    __builtin_amdgcn_sched_group_barrier(matrix, 1, 0);
    __builtin_amdgcn_sched_group_barrier(arithmetic, 3, 0);
    __builtin_amdgcn_sched_group_barrier(shared_store, 1, 0);
    __builtin_amdgcn_sched_group_barrier(global_load, 1, 0);
  }
#endif
}

}  // namespace amd
