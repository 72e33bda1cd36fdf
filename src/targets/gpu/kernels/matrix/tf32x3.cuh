// The arithmetic of 3xTF32, which gives float32's accuracy on tensor cores that take only tf32.
//
// Each operand is the sum of a high part of 11 bits and a low one, and a b is taken as ah bh + ah bl + al bh.
// Tensor cores truncate as they add, so they sum only a short run of K, and the runs are added in float32.
//
// Both operands are scaled by 2^13, so that tf32 holds the parts of the smallest subnormal too. That leaves
// no room for huge values, and an infinity has no parts. A run that has either is multiplied by plain FMAs,
// and so overflows, and gives infinities and NaN, just as they do.
#pragma once

#include "kernels/matrix/mma_instructions.cuh"

namespace tf32x3 {

constexpr float scale = 0x1p13F;

/// Their sum is exactly the scaled value. The tensor cores may drop the last bit of `low`.
struct Parts {
  float high;
  float low;
};

/// Veltkamp's splitting, which rounds to nearest.
INGOT_DEVICE Parts split(float value) {
  const float high = fmaf(value, -0x1p13F * scale, value * ((0x1p13F + 1) * scale));
  return {high, fmaf(value, scale, -high)};
}

INGOT_DEVICE float joined(const Parts& parts) { return (parts.high + parts.low) * (1 / scale); }

/// Below this, 32 scaled products cannot overflow. A NaN is not huge, since its parts are NaN too.
INGOT_DEVICE bool is_huge(float magnitude) { return magnitude > 0x1p48F; }

/// Adds a sum of scaled products.
INGOT_DEVICE float add_scaled(float total, float sum) { return fmaf(sum, 1 / (scale * scale), total); }

}  // namespace tf32x3

/// The wave-level MMA, over an MmaSync of float32. A run is one instruction's K.
template <class Base>
struct Tf32x3Mma : Base {
  using FragmentA = typename Base::FragmentA;
  using FragmentB = typename Base::FragmentB;

  INGOT_DEVICE void add(const FragmentA& left, const FragmentB& right) {
    if (any_lane(tf32x3::is_huge(fmaxf(largest(left), largest(right))))) return add_plainly(left, right);
    const Split<FragmentA> a(left);
    const Split<FragmentB> b(right);
    INGOT_UNROLL
    for (int j = 0; j < Base::lane_columns / 2; ++j) {
      const unsigned* high = b.high.words[j / 2] + j % 2 * 2;
      const unsigned* low = b.low.words[j / 2] + j % 2 * 2;
      float sums[Base::lane_rows / 2][4] = {};
      INGOT_UNROLL
      for (int term = 0; term < 3; ++term) {
        const unsigned* part = term == 1 ? low : high;
        INGOT_UNROLL
        for (int i = 0; i < Base::lane_rows / 2; ++i)
          mma<f32, f32, float>(sums[i], (term == 0 ? a.low : a.high).words[i], part[0], part[1]);
      }
      INGOT_UNROLL
      for (int i = 0; i < 2 * Base::lane_rows; ++i) {
        float& total = this->acc[i / 4][j][i % 4];
        total = tf32x3::add_scaled(total, sums[i / 4][i % 4]);
      }
    }
  }

 private:
  template <class Fragment>
  struct Split {
    Fragment high;
    Fragment low;

    INGOT_DEVICE explicit Split(const Fragment& whole) {
      INGOT_UNROLL
      for (int i = 0; i < static_cast<int>(sizeof(Fragment)) / 4; ++i) {
        const tf32x3::Parts parts = tf32x3::split(bit_cast<float>(whole.words[i / 4][i % 4]));
        high.words[i / 4][i % 4] = bit_cast<unsigned>(parts.high);
        low.words[i / 4][i % 4] = bit_cast<unsigned>(parts.low);
      }
    }
  };

  template <class Fragment>
  static INGOT_DEVICE float largest(const Fragment& fragment) {
    float magnitude = 0;
    INGOT_UNROLL
    for (int i = 0; i < static_cast<int>(sizeof(Fragment)) / 4; ++i)
      magnitude = fmaxf(magnitude, fabsf(bit_cast<float>(fragment.words[i / 4][i % 4])));
    return magnitude;
  }

  INGOT_DEVICE void add_plainly(const FragmentA& left, const FragmentB& right) {
    INGOT_NO_UNROLL
    for (int k = 0; k < 8; ++k) {
      const auto from = [k](unsigned first_half, unsigned second_half, int position) {
        return bit_cast<float>(shuffle(k < 4 ? first_half : second_half, 4 * position + k % 4));
      };
      float a[Base::lane_rows];
      INGOT_UNROLL
      for (int i = 0; i < Base::lane_rows; ++i)
        a[i] = from(left.words[i / 2][i % 2], left.words[i / 2][i % 2 + 2], lane_id() / 4);
      INGOT_UNROLL
      for (int j = 0; j < Base::lane_columns; ++j) {
        const unsigned* words = right.words[j / 4] + j / 2 % 2 * 2;
        const float b = from(words[0], words[1], lane_id() % 4 * 2 + j % 2);
        INGOT_UNROLL
        for (int i = 0; i < Base::lane_rows; ++i) this->at(i, j) = fmaf(a[i], b, this->at(i, j));
      }
    }
  }
};
