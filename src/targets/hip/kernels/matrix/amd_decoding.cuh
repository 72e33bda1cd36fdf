// A wave of kernels/matrix/paged_decoding.cuh on AMD's matrix cores. It takes 16 keys at a time from global
// memory straight into the operands of S' = K Q' and O' = V' P', whose columns are the query heads. So a lane
// has one head, and rescaling needs no exchange.
//
// The rows of V' may be any elements of a value. A lane loads adjacent elements of the values whose weights
// it holds, and each of those elements goes to an instruction of its own.
#pragma once

#include "kernels/matrix/transposed_tile.cuh"

namespace amd {

/// `dim` is a multiple of 64. Where a function takes `is_seen`, that says which of the 16 keys to read.
template <class T, int dim, class Softmax>
class DecodingWave {
 public:
  /// That of head `member()`.
  INGOT_DEVICE DecodingWave(const T* query, int length) {
    INGOT_UNROLL
    for (int i = 0; i < key_loads; ++i)
      query_[i] = load_or_zeros<8>(query + key_element(i), key_element(i) < length);
  }

  template <class IsSeen>
  INGOT_DEVICE void load_keys(const T* keys, int length, IsSeen is_seen) {
    INGOT_UNROLL
    for (int i = 0; i < key_loads; ++i) {
      keys_[i] = buffer_load<8>(keys, member() * length + key_element(i),
                                is_seen(member()) & (key_element(i) < length));
    }
    keep_order();
  }

  template <class IsSeen>
  INGOT_DEVICE void load_values(const T* values, int length, IsSeen is_seen) {
    INGOT_UNROLL
    for (int n = 0; n < value_passes * lane_accumulators; ++n) {
      const int key = accumulator_row(n % lane_accumulators);
      const int element = (n / lane_accumulators * 16 + member()) * value_width;
      values_[n / lane_accumulators][n % lane_accumulators] =
          buffer_load<value_width>(values, key * length + element, is_seen(key) & (element < length));
    }
    keep_order();
  }

  /// Frees the keys' registers.
  INGOT_DEVICE void multiply_keys() {
    INGOT_UNROLL
    for (float& score : scores_) score = 0;
    INGOT_UNROLL
    for (int i = 0; i < key_loads; ++i) multiply<T, T>(scores_, operand(keys_[i]), operand(query_[i]));
    keep_order();
  }

  /// Frees the values' registers. `finished(score, key)` scales and masks a score.
  template <class Finished>
  INGOT_DEVICE void multiply_values(Finished finished) {
    float weights[8] = {};
    float found = largest_;
    INGOT_UNROLL
    for (int i = 0; i < lane_accumulators; ++i) {
      weights[i] = finished(scores_[i], accumulator_row(i));
      found = fmaxf(found, weights[i]);
    }
    found = across_groups(found, [](float a, float b) { return fmaxf(a, b); });
    const float rescale = Softmax::weight(largest_ - Softmax::pivot(found));
    largest_ = found;
    sum_ *= rescale;
    INGOT_UNROLL
    for (int i = 0; i < lane_accumulators; ++i) {
      // The sum is that of the rounded weights.
      weights[i] = decode(encode<T>(Softmax::weight(weights[i] - Softmax::pivot(found))));
      sum_ += weights[i];
    }
    const OperandOf<T> p = operand(encode_vector<T, 8>(weights));
    INGOT_UNROLL
    for (int n = 0; n < dim / 16; ++n) {
      Vector<T, 8> elements{};
      INGOT_UNROLL
      for (int i = 0; i < lane_accumulators; ++i) {
        if (i % 2 == 0) elements.words[i / 2] = gather_word(values_[n / value_width] + i, n % value_width);
        output_[n][i] *= rescale;
      }
      multiply<T, T>(output_[n], operand(elements), p);
    }
    keep_order();
  }

  /// A head's `line` is its unnormalised O, its maximum score and its sum of weights.
  INGOT_DEVICE void store(float* line, bool has_head) const {
    const float statistics[2] = {largest_, across_groups(sum_, [](float a, float b) { return a + b; })};
    if (!has_head) return;
    if (group() == 0) store_vector(line + dim, encode_vector<float, 2>(statistics));
    INGOT_UNROLL
    for (int n = 0; n < dim / 16; ++n) {
      INGOT_UNROLL
      for (int i = 0; i < lane_accumulators; ++i)
        line[(n / value_width * 16 + accumulator_row(i)) * value_width + n % value_width] = output_[n][i];
    }
  }

 private:
  static constexpr int key_loads = dim / (8 * groups);
  static constexpr int value_width = dim % 128 == 0 ? 8 : 4;
  static constexpr int value_passes = dim / (16 * value_width);

  static INGOT_DEVICE int key_element(int load) { return 8 * (load * groups + group()); }

  /// From each group's own eight elements.
  static INGOT_DEVICE OperandOf<T> operand(const Vector<T, 8>& own) {
    OperandOf<T> made;
    INGOT_UNROLL
    for (int word = 0; word < sizeof(made) / 4; ++word)
      made.words[word] =
          groups_repeat ? shuffle_word(own.words[word % 4], word / 4 * 16 + member()) : own.words[word % 4];
    return made;
  }

  Vector<T, 8> query_[key_loads];
  Vector<T, 8> keys_[key_loads];
  Vector<T, value_width> values_[value_passes][lane_accumulators];
  float scores_[lane_accumulators];
  float output_[dim / 16][lane_accumulators] = {};
  float largest_ = -infinity;
  /// Of this group's keys.
  float sum_ = 0;
};

}  // namespace amd
