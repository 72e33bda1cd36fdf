// Finds the largest magnitudes in an attention's queries and keys, which bound its scores. A mask that is
// added hides a key only if the score is not NaN and cannot make up for it, so the kernel that follows skips
// hidden keys only within those bounds. Each of `reach_parts` blocks leaves a pair, and that kernel joins
// them.
#pragma once

#include "kernels/matrix/attention_rules.cuh"

/// A tensor of four axes, in the order of its memory. The last is counted in vectors.
template <class T>
struct ReachOperand {
  const T* data;
  i64 strides[3];
  /// Of all axes but the first.
  Divisor sizes[3];
  int vectors;

  /// For this thread's share.
  template <int threads, int width>
  INGOT_DEVICE float largest() const {
    constexpr int at_once = 4;
    constexpr int all_threads = reach_parts * threads;
    float found = 0;
    INGOT_NO_UNROLL
    for (int first = block_id() * threads + thread_id(); first < vectors; first += at_once * all_threads) {
      Vector<T, width> loaded[at_once];
      INGOT_UNROLL
      for (int i = 0; i < at_once; ++i) {
        const int number = first + i * all_threads < vectors ? first + i * all_threads : first;
        const int line = sizes[2].divide(number);
        const int plane = sizes[1].divide(line);
        loaded[i] = load_vector<width>(
            data + sizes[0].divide(plane) * strides[0] + sizes[0].remainder(plane) * strides[1] +
            sizes[1].remainder(line) * strides[2] + sizes[2].remainder(number) * width);
      }
      INGOT_UNROLL
      for (int i = 0; i < at_once; ++i) {
        Value<T> values[width];
        decode_vector(loaded[i], values);
        INGOT_UNROLL
        for (int e = 0; e < width; ++e) found = max_with_nan(found, fabsf(static_cast<float>(values[e])));
      }
    }
    return found;
  }
};

/// `gap` is null for an infinite one. The queries are not read if even `largest_query` is far within it.
template <int threads, int width, class T>
INGOT_DEVICE void attention_reach(const ReachOperand<T>& q, const ReachOperand<T>& k, const float* gap,
                                  float largest_query, float* reaches) {
  constexpr float vast_gap = 1e30F;
  constexpr int waves = threads / wave_size;
  pdl_launch_dependents();
  pdl_wait();
  const float least = gap != nullptr ? *gap : infinity;
  float found[2] = {least == infinity ? 1 : largest_query, k.template largest<threads, width>()};
  if (least != infinity && !(least > vast_gap && largest_query < 1e5F))
    found[0] = q.template largest<threads, width>();

  auto* by_wave = reinterpret_cast<float*>(shared_memory());
  INGOT_UNROLL
  for (int i = 0; i < 2; ++i) {
    INGOT_UNROLL
    for (int lanes = 1; lanes < wave_size; lanes *= 2)
      found[i] = max_with_nan(found[i], shuffle_xor(found[i], lanes));
    if (lane_id() == 0) by_wave[i * waves + wave_id()] = found[i];
  }
  sync_block();
  if (thread_id() >= 2) return;
  float largest = 0;
  INGOT_UNROLL
  for (int wave = 0; wave < waves; ++wave)
    largest = max_with_nan(largest, by_wave[thread_id() * waves + wave]);
  reaches[2 * block_id() + thread_id()] = largest;
}
