// The moments of each channel of a channels-last tensor, from one read of it. Neighbouring threads take
// neighbouring channels, and several blocks share the pixels. A thread sums its values' distances from the
// first, and those partial moments are joined as in Chan's algorithm, so no large sums of squares cancel.
//
// `Loop` has one sum, whose operand is the value, and the settings threads, team, unroll and parts of
// rows.cuh. `partials(args)` gets [3, channels, parts]: each part's count, its sum, and its sum of squared
// deviations from its own mean.
#pragma once

#include "kernels/loops/rows.cuh"

namespace loops {

INGOT_DEVICE bool is_finite(float value) { return value - value == 0; }

template <class Loop>
INGOT_DEVICE void run_moments(const Arguments& args) {
  using Index = typename Loop::Index;
  constexpr int width = Loop::width;
  constexpr int teams = Loop::threads / Loop::team;
  constexpr int stride = Loop::team * Loop::parts;
  pdl_launch_dependents();
  const int member = static_cast<unsigned>(thread_id()) / teams;
  const Index first_tile = static_cast<Index>(block_id()) * teams;
  const Index tiles = Loop::row_count(args);
  const Index pixels = Loop::chunk_count(args);
  const auto row =
      Loop::row(args, smaller<Index>(first_tile + static_cast<unsigned>(thread_id()) % teams, tiles - 1));
  pdl_wait();

  float count = 0;
  float pivots[width] = {};
  float sums[width] = {};
  float squares[width] = {};
  INGOT_NO_UNROLL
  for (Index first = block_id(1) * Loop::team + member; first < pixels; first += stride * Loop::unroll) {
    typename Loop::Inputs inputs[Loop::unroll];
    INGOT_UNROLL
    for (int i = 0; i < Loop::unroll; ++i) {
      const Index pixel = smaller<Index>(first + i * stride, pixels - 1);
      Loop::load_constants(args, row, pixel, inputs[i]);
      Loop::load(args, row, pixel, inputs[i]);
    }
    INGOT_UNROLL
    for (int i = 0; i < Loop::unroll; ++i) {
      if (first + i * stride >= pixels) continue;
      typename Loop::Totals values;
      // Adding to a negative zero costs no instruction.
      Loop::template each_total<0>(values, [](auto& total, int) {
        INGOT_UNROLL
        for (int c = 0; c < width; ++c) total.values[c] = -0.0F;
      });
      Loop::template accumulate<0>(args, row, first + i * stride, inputs[i], values);
      Loop::template each_total<0>(values, [&](auto& total, int) {
        INGOT_UNROLL
        for (int c = 0; c < width; ++c) {
          const float value = total.values[c];
          // An infinite pivot would turn an infinite sum into NaN.
          if (i == 0 && count == 0) pivots[c] = is_finite(value) ? value : 0;
          sums[c] += value - pivots[c];
          squares[c] += (value - pivots[c]) * (value - pivots[c]);
        }
      });
      ++count;
    }
  }

  constexpr int channels = teams * width;
  auto* means = reinterpret_cast<float*>(shared_memory());
  float* deviations = means + Loop::team * channels;
  float* counts = deviations + Loop::team * channels;
  const float share = count > 0 ? 1 / count : 0;
  INGOT_UNROLL
  for (int c = 0; c < width; ++c) {
    const float centered = larger(squares[c] - sums[c] * (sums[c] * share), 0.0F);
    means[thread_id() * width + c] = pivots[c] + sums[c] * share;
    deviations[thread_id() * width + c] = is_finite(squares[c]) ? centered : squares[c];
  }
  if (thread_id() % teams == 0) counts[member] = count;
  sync_block();

  const long long all = static_cast<long long>(tiles) * width;
  const long long channel = static_cast<long long>(first_tile) * width + thread_id();
  if (thread_id() >= channels || channel >= all) return;
  const float pivot = is_finite(means[thread_id()]) ? means[thread_id()] : 0;
  float total = 0;
  float sum = 0;
  for (int i = 0; i < Loop::team; ++i) {
    total += counts[i];
    sum += counts[i] * (means[i * channels + thread_id()] - pivot);
  }
  const float mean = total > 0 ? pivot + sum / total : 0;
  float spread = 0;
  for (int i = 0; i < Loop::team; ++i) {
    const float distance = means[i * channels + thread_id()] - mean;
    spread += deviations[i * channels + thread_id()] + counts[i] * distance * distance;
  }
  float* partials = Loop::partials(args) + channel * Loop::parts + block_id(1);
  partials[0] = total;
  partials[all * Loop::parts] = mean * total;
  partials[2 * all * Loop::parts] = spread;
}

}  // namespace loops
