// NVIDIA's tensor core instructions, ldmatrix and mma.sync, and the simulator's model of them, lane by lane.
//
// Whatever the type, one mma.sync has M = 16, N = 8 and 32 bytes of K. A fragment is made of blocks of 8
// positions by 16 bytes, of which lane l holds word l % 4 of position l / 4. A's four blocks are (rows 0-7,
// rows 8-15) for each half of K; B has a block for each half. Lane l accumulates columns 2 * (l % 4) and the
// next, of rows l / 4 and 8 + l / 4.
#pragma once

#include "kernels/prelude.cuh"

#if defined(INGOT_SIMULATED)

__attribute__((noinline)) inline bool any_lane(bool holds) {
  const u32 mine = holds ? 1 : 0;
  u32 lanes[32];
  __builtin_memcpy(lanes, wave_exchange(&mine, sizeof(mine)), sizeof(lanes));
  for (const u32 lane : lanes) holds |= lane != 0;
  return holds;
}

template <bool transposed>
__attribute__((noinline)) void ldmatrix(unsigned (&words)[4], const void* line) {
  const auto mine = load_vector<8>(static_cast<const u16*>(line));
  u16 lines[4][8][8];
  __builtin_memcpy(lines, wave_exchange(&mine, sizeof(mine)), sizeof(lines));
  const int position = lane_id() / 4;
  const int k = lane_id() % 4 * 2;
  for (int block = 0; block < 4; ++block) {
    const auto element = [&](int i) -> u32 {
      return transposed ? lines[block][i][position] : lines[block][position][i];
    };
    words[block] = element(k) | element(k + 1) << 16;
  }
}

INGOT_DEVICE unsigned round_to_tf32(unsigned bits) {
  const bool finite = (bits & 0x7f800000U) != 0x7f800000U;
  return finite ? (bits + 0x1000U) & ~0x1fffU : bits;
}

template <class A, class B, class Accumulator>
__attribute__((noinline)) void mma(Accumulator (&acc)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  constexpr int per_word = 4 / sizeof(A);
  constexpr unsigned kept = sizeof(A) == 4 ? ~0x1fffU : ~0U;
  struct Lane {
    A a[4][per_word];
    B b[2][per_word];
  };
  const unsigned mine[6] = {a[0] & kept, a[1] & kept, a[2] & kept, a[3] & kept, b0 & kept, b1 & kept};
  Lane lanes[8][4];
  __builtin_memcpy(lanes, wave_exchange(mine, sizeof(mine)), sizeof(lanes));
  for (int i = 0; i < 4; ++i) {
    const Lane* row = lanes[lane_id() / 4];
    const Lane* column = lanes[lane_id() % 4 * 2 + i % 2];
    Choose<is_same<Accumulator, float>, double, unsigned> sum = acc[i];
    for (int k = 0; k < 8 * per_word; ++k) {
      const int half = k / (4 * per_word);
      const int word = k / per_word % 4;
      sum += static_cast<decltype(sum)>(decode(row[word].a[2 * half + i / 2][k % per_word])) *
             static_cast<decltype(sum)>(decode(column[word].b[half][k % per_word]));
    }
    acc[i] = static_cast<Accumulator>(sum);
  }
}

#else

/// Every lane of the wave must call it.
INGOT_DEVICE bool any_lane(bool holds) { return __any_sync(0xffffffffU, holds); }

/// Lanes 8i to 8i + 7 name the 16-byte lines of block i. `transposed` takes lines that run along positions,
/// and needs 16-bit elements.
template <bool transposed>
INGOT_DEVICE void ldmatrix(unsigned (&words)[4], const void* line) {
  const auto shared = static_cast<unsigned>(__cvta_generic_to_shared(line));
  if constexpr (transposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(shared));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(shared));
  }
}

/// To nearest; the instruction would truncate.
INGOT_DEVICE unsigned round_to_tf32(unsigned bits) {
#if __CUDA_ARCH__ >= 900
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(bit_cast<float>(bits)));
#else
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(bit_cast<float>(bits)));
#endif
  return bits;
}

template <class A, class B, class Accumulator>
INGOT_DEVICE void mma(Accumulator (&acc)[4], const unsigned (&a)[4], unsigned b0, unsigned b1);

#define INGOT_DEFINE_MMA(A, B, Accumulator, constraint, form)                                         \
  template <>                                                                                         \
  INGOT_DEVICE void mma<A, B, Accumulator>(Accumulator(&acc)[4], const unsigned (&a)[4], unsigned b0, \
                                           unsigned b1) {                                             \
    asm volatile("mma.sync.aligned." form " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"    \
                 : constraint(acc[0]), constraint(acc[1]), constraint(acc[2]), constraint(acc[3])     \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));                     \
  }

INGOT_DEFINE_MMA(f32, f32, float, "+f", "m16n8k8.row.col.f32.tf32.tf32.f32")
INGOT_DEFINE_MMA(f16, f16, float, "+f", "m16n8k16.row.col.f32.f16.f16.f32")
INGOT_DEFINE_MMA(bf16, bf16, float, "+f", "m16n8k16.row.col.f32.bf16.bf16.f32")
INGOT_DEFINE_MMA(f8e4m3fn, f8e4m3fn, float, "+f", "m16n8k32.row.col.f32.e4m3.e4m3.f32")
INGOT_DEFINE_MMA(f8e5m2, f8e5m2, float, "+f", "m16n8k32.row.col.f32.e5m2.e5m2.f32")
INGOT_DEFINE_MMA(i8, i8, int, "+r", "m16n8k32.row.col.s32.s8.s8.s32")
INGOT_DEFINE_MMA(i8, u8, int, "+r", "m16n8k32.row.col.s32.s8.u8.s32")
INGOT_DEFINE_MMA(u8, i8, int, "+r", "m16n8k32.row.col.s32.u8.s8.s32")
INGOT_DEFINE_MMA(u8, u8, int, "+r", "m16n8k32.row.col.s32.u8.u8.s32")
#undef INGOT_DEFINE_MMA

#endif
