#include "opt/range/weight_norms.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <mutex>
#include <numeric>

#include "base/parallel.h"

namespace ingot::opt {
namespace {

constexpr std::int64_t elements_per_task = 1 << 16;

/// Weights in the order of their memory, as [outer, channels, inner].
struct Channels {
  Channels(const Tensor& weights, int axis) {
    std::vector<int> order(weights.rank());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, std::greater(), [&](int a) { return std::abs(weights.strides()[a]); });
    memory = weights.transposed(order).dense();
    std::int64_t* part = &outer;
    for (const int a : order) {
      if (a == axis) part = &inner;
      (a == axis ? count : *part) *= weights.shape()[a];
    }
  }

  /// A model's file may hold its tensors at any address.
  float at(std::int64_t index) const {
    float value = 0;
    std::memcpy(&value, memory.data_as<char>() + index * sizeof value, sizeof value);
    return value;
  }

  Tensor memory;
  std::int64_t outer = 1;
  std::int64_t count = 1;
  std::int64_t inner = 1;
};

}  // namespace

Extremes extremes_of(const Tensor& weights) {
  constexpr float infinity = std::numeric_limits<float>::infinity();
  const Channels all(weights, -1);
  Extremes found = {infinity, -infinity};
  std::mutex mutex;
  parallel_for(all.outer, elements_per_task, [&](std::int64_t begin, std::int64_t end) {
    float low = infinity;
    float high = -infinity;
#pragma omp simd reduction(min : low) reduction(max : high)
    for (std::int64_t i = begin; i < end; ++i) {
      const float value = all.at(i);
      low = value < low ? value : low;
      high = value > high ? value : high;
    }
    const std::lock_guard lock(mutex);
    found = {std::min<double>(found.low, low), std::max<double>(found.high, high)};
  });
  return found.low <= found.high ? found : Extremes();
}

ChannelNorms channel_norms(const Tensor& weights, int axis) {
  const Channels w(weights, axis);
  std::vector<float> sums(w.count);
  std::vector<float> squares(w.count);
  constexpr std::int64_t least_adjacent = 64;
  const std::int64_t grain = std::max(elements_per_task / (w.outer * w.inner), least_adjacent / w.inner + 1);
  parallel_for(w.count, grain, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t row = 0; row < w.outer * w.count; row += w.count) {
      if (w.inner == 1) {
#pragma omp simd
        for (std::int64_t channel = begin; channel < end; ++channel) {
          const float value = w.at(row + channel);
          sums[channel] += std::abs(value);
          squares[channel] += value * value;
        }
        continue;
      }
      for (std::int64_t channel = begin; channel < end; ++channel) {
        float sum = 0;
        float square = 0;
#pragma omp simd reduction(+ : sum, square)
        for (std::int64_t i = 0; i < w.inner; ++i) {
          const float value = w.at((row + channel) * w.inner + i);
          sum += std::abs(value);
          square += value * value;
        }
        sums[channel] += sum;
        squares[channel] += square;
      }
    }
  });
  // A channel with a NaN weight gives NaN in any type, so it is passed over.
  const auto largest = [](const std::vector<float>& values) {
    return std::accumulate(values.begin(), values.end(), 0.0,
                           [](double a, double b) { return std::fmax(a, b); });
  };
  return {largest(sums), std::sqrt(largest(squares))};
}

bool has_both_signs(const Tensor& weights, int axis) {
  const Channels w(weights, axis);
  for (std::int64_t line = 0; line < w.outer * w.inner; ++line) {
    const std::int64_t first = line / w.inner * w.count * w.inner + line % w.inner;
    bool rises = false;
    bool falls = false;
    for (std::int64_t channel = 0; channel < w.count && !(rises && falls); ++channel) {
      rises |= w.at(first + channel * w.inner) >= 0;
      falls |= w.at(first + channel * w.inner) <= 0;
    }
    if (!rises || !falls) return false;
  }
  return true;
}

}  // namespace ingot::opt
