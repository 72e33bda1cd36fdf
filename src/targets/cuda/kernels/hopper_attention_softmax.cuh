// The online softmax of Hopper's flash attention, for a thread's two rows.
//
// Weights are relative to a pivot for each row, which is the largest score of some earlier steps. Finding a
// step's largest score, and rescaling O to it, takes a third of the softmax's instructions. But any pivot
// gives the same result while no weight overflows, and the row sums show whether one has. So a step first
// tries the pivots that it has, and searches only if that fails.
#pragma once

#include "kernels/hopper.cuh"
#include "kernels/matrix/attention_rules.cuh"

/// `may_be_huge` says whether a row's scores may all hold a mask's huge number.
template <class PvGemm, int count, bool may_be_huge>
class WarpgroupSoftmax {
 public:
  /// Runs while the last P V does. Scores count times `unit`, which is positive.
  INGOT_DEVICE void look_ahead(const float (&scores)[count], float unit) {
    if constexpr (!PvGemm::has_headroom) {
      find_largest(scores, unit);
      // This keeps the assembler from lifting the wait for P V above the search.
      pin(largest_);
    }
  }

  /// Gives `pv`, which is idle, its next weights.
  INGOT_DEVICE void weigh(float (&scores)[count], float unit, PvGemm& pv) {
    // Half of float16's range.
    constexpr float largest_sum = 32768;
    float sums[2];
    bool searches = !PvGemm::has_headroom || must_search_;
    if (!searches) {
      exponentiate(scores, unit, pv, sums);
      searches = __any_sync(~0U, !(sums[0] + sums[1] < largest_sum));
    }
    if (searches) {
      if constexpr (PvGemm::has_headroom) find_largest(scores, unit);
      move_pivots(scores, unit, pv);
      exponentiate(scores, unit, pv, sums);
    }
    sums_[0] += sums[0];
    sums_[1] += sums[1];
  }

  /// Every lane calls it.
  INGOT_DEVICE float row_sum(const PvGemm& pv, int r) const {
    if constexpr (PvGemm::sums_rows) {
      return pv.row_sum(r);
    } else {
      const float pair = sums_[r] + shuffle_xor(sums_[r], 1);
      return pair + shuffle_xor(pair, 2);
    }
  }

  INGOT_DEVICE float weight_of_sink(float sink, int r) const {
    return quick_exp2(fmaf(sink_exponent(sink, pivots_[r]), log2_e, PvGemm::weight_exponent));
  }

 private:
  static constexpr float log2_e = 1.4426950408889634F;

  INGOT_DEVICE void find_largest(const float (&scores)[count], float unit) {
    // A scheduler has few of these warps, so one chain of comparisons would leave it mostly idle.
    float chains[4] = {scores[0], scores[1], scores[2], scores[3]};
    INGOT_UNROLL
    for (int i = 4; i < count; ++i) chains[i % 4] = fmaxf(chains[i % 4], scores[i]);
    INGOT_UNROLL
    for (int r = 0; r < 2; ++r)
      largest_[r] = fmaxf(pivots_[r], fmaxf(chains[2 * r], chains[2 * r + 1]) * unit);
    INGOT_UNROLL
    for (int i = 0; i < 4; ++i)
      largest_[i % 2] = fmaxf(largest_[i % 2], shuffle_xor(largest_[i % 2], 1 + i / 2));
  }

  INGOT_DEVICE void move_pivots(float (&scores)[count], float& unit, PvGemm& pv) {
    constexpr float huge = 1024;
    // Scores that have risen this steeply, as under ALiBi, are likely to go on.
    constexpr float steep = 0x1p-12F;
    float bases[2];
    float factors[2];
    bool is_unsettled = false;
    INGOT_UNROLL
    for (int r = 0; r < 2; ++r) {
      bases[r] = largest_[r] == -infinity ? 0.0F : largest_[r];
      factors[r] = quick_exp2((pivots_[r] - bases[r]) * log2_e);
      is_unsettled |= !(fabsf(largest_[r]) <= huge) || (factors[r] < steep && pivots_[r] >= -huge);
      pivots_[r] = largest_[r];
      sums_[r] *= factors[r];
    }
    if constexpr (PvGemm::has_headroom) must_search_ = __any_sync(~0U, is_unsettled);
    pv.rescale(factors);
    // One FMA scales a score and subtracts the pivot, whose own product is rounded first. That would spoil a
    // row whose every score has a mask's huge number in it.
    if (may_be_huge && fmaxf(fabsf(bases[0]), fabsf(bases[1])) > huge) {
      INGOT_UNROLL
      for (int i = 0; i < count; ++i) scores[i] = rounded_product(scores[i], unit) - bases[i / 2 % 2];
      bases[0] = bases[1] = 0;
      unit = 1;
    }
    INGOT_UNROLL
    for (int r = 0; r < 2; ++r) offsets_[r] = fmaf(-bases[r], log2_e, PvGemm::weight_exponent);
  }

  INGOT_DEVICE void exponentiate(const float (&scores)[count], float unit, PvGemm& pv,
                                 float (&sums)[2]) const {
    float weights[count];
    float chains[4];
    INGOT_UNROLL
    for (int i = 0; i < count; ++i) {
      weights[i] = quick_exp2(fmaf(scores[i], unit * log2_e, offsets_[i / 2 % 2]));
      chains[i % 4] = i < 4 ? weights[i] : chains[i % 4] + weights[i];
    }
    pv.take_weights(weights);
    sums[0] = chains[0] + chains[1];
    sums[1] = chains[2] + chains[3];
  }

  float pivots_[2] = {-infinity, -infinity};
  /// What is added to a score's logarithm to base 2.
  float offsets_[2];
  /// This thread's share of the weights so far.
  float sums_[2] = {};
  float largest_[2];
  /// The same in all lanes.
  bool must_search_ = true;
};
