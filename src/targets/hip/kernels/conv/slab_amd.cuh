// The MMA of kernels/conv/fragments.cuh on AMD's matrix cores. The instructions are given the weights first,
// and so compute the transposed product, which leaves a lane adjacent columns of one row.
//
// A step of K is a piece of 16 bytes for each group of lanes. A fragment of weights is [pieces][16 columns].
#pragma once

#include "kernels/matrix/amd_instructions.cuh"

namespace slab {

constexpr int row_lanes = amd::groups;
constexpr int lane_rows = 1;
constexpr int columns = 16;
constexpr int lane_sums = amd::lane_accumulators;
constexpr int step_bytes = 16 * row_lanes;

INGOT_DEVICE int row(int /*r*/) { return amd::member(); }
INGOT_DEVICE int place() { return amd::group(); }

using Rows = amd::OperandOf<f16>;
using Weights = Rows;

/// The lane's pieces of a row or a column, whose first is at `offset`.
INGOT_DEVICE Rows load_pieces(int offset, int piece_pitch) {
  Rows operand;
  INGOT_UNROLL
  for (int i = 0; i < sizeof(Rows) / 16; ++i) {
    const int piece = amd::groups_repeat ? i : amd::group();
    const auto words =
        load_vector<4>(reinterpret_cast<const u32*>(shared_memory() + offset + piece * piece_pitch));
    INGOT_UNROLL
    for (int word = 0; word < 4; ++word) operand.words[4 * i + word] = words.words[word];
  }
  return operand;
}

INGOT_DEVICE Rows load_rows(int offset, int pitch) { return load_pieces(offset + amd::member() * pitch, 16); }
INGOT_DEVICE Weights load_weights(int offset) {
  return load_pieces(offset + amd::member() * 16, 16 * columns);
}

template <class A, class B, class Sum>
INGOT_DEVICE void multiply(Sum (&acc)[lane_sums], const Rows& a, const Weights& b) {
  if constexpr (is_same<A, u8> && !amd::takes_unsigned_bytes) {
    // a * b == (a - 128) * b + 128 * b
    Rows lowered;
    Rows ones;
    INGOT_UNROLL
    for (int word = 0; word < sizeof(Rows) / 4; ++word) {
      lowered.words[word] = a.words[word] ^ 0x80808080U;
      ones.words[word] = 0x01010101U;
    }
    int totals[lane_sums] = {};
    amd::multiply<B, i8>(totals, b, ones);
    INGOT_UNROLL
    for (int i = 0; i < lane_sums; ++i) acc[i] += 128 * totals[i];
    amd::multiply<B, i8>(acc, b, lowered);
  } else {
    amd::multiply<B, A>(acc, b, a);
  }
}

/// The `count` fragments of the weights start at `offset`.
template <class A, class B, class Sum, int slabs, int count>
INGOT_DEVICE void add_held(Sum (&acc)[slabs][count][lane_sums], const Vector<u32, 4> (&a)[slabs],
                           int offset) {
  Rows rows[slabs];
  INGOT_UNROLL
  for (int i = 0; i < 4 * slabs; ++i) {
    const u32 own = a[i / 4].words[i % 4];
    if constexpr (amd::groups_repeat) {
      const u32 other = shuffle_word_xor(own, 16);
      rows[i / 4].words[i % 4] = amd::group() == 0 ? own : other;
      rows[i / 4].words[4 + i % 4] = amd::group() == 0 ? other : own;
    } else {
      rows[i / 4].words[i % 4] = own;
    }
  }
  INGOT_UNROLL
  for (int j = 0; j < count; ++j) {
    const Weights b = load_weights(offset + j * columns * step_bytes);
    INGOT_UNROLL
    for (int i = 0; i < slabs; ++i) slab::multiply<A, B>(acc[i][j], rows[i], b);
  }
}

}  // namespace slab
