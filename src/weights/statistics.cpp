#include "weights/statistics.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <mutex>
#include <numeric>
#include <string>
#include <vector>

#include "base/format.h"
#include "base/lru_cache.h"
#include "base/parallel.h"

namespace ingot {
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

Statistic find_extremes(const Tensor& weights) {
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
  return found.low <= found.high ? Statistic{found.low, found.high} : Statistic();
}

Statistic find_largest_magnitude(const Tensor& weights) {
  constexpr std::int32_t magnitude_bits = 0x7fffffff;
  constexpr std::int32_t infinity_bits = 0x7f800000;
  const Channels all(weights, -1);
  std::int32_t largest = 0;
  for (std::int64_t i = 0; i < all.outer; ++i) {
    const std::int32_t bits = std::bit_cast<std::int32_t>(all.at(i)) & magnitude_bits;
    largest = std::max(largest, bits < infinity_bits ? bits : 0);
  }
  return {std::bit_cast<float>(largest)};
}

Statistic find_channel_norms(const Tensor& weights, int axis) {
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

bool find_both_signs(const Tensor& weights, int axis) {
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

}  // namespace

Statistic remembered(const Weight& weight, std::string_view question,
                     const std::function<Statistic(const Tensor&)>& compute) {
  // Fewer are read sooner than their key is written.
  constexpr std::int64_t least_elements = 1 << 14;
  constexpr std::size_t most_answers = 1 << 14;
  if (weight.elements() < least_elements) return compute(weight.read());
  static std::mutex mutex;
  // Never destroyed, since other threads may compile while the process exits.
  static auto& answers = *new LruCache<std::string, Statistic>(most_answers);
  const std::string key = text("{} {} {}", weight.key(), join(weight.shape()), question);
  {
    const std::lock_guard lock(mutex);
    if (const Statistic* known = answers.find(key)) return *known;
  }
  const Statistic answer = compute(weight.read());
  const std::lock_guard lock(mutex);
  return answers.emplace(key, answer);
}

Extremes extremes_of(const Weight& weights) {
  const auto [low, high] = remembered(weights, "extremes", find_extremes);
  return {low, high};
}

double largest_magnitude(const Weight& weights) {
  return remembered(weights, "magnitude", find_largest_magnitude)[0];
}

ChannelNorms channel_norms(const Weight& weights, int axis) {
  const auto find = [axis](const Tensor& elements) { return find_channel_norms(elements, axis); };
  const auto [l1, l2] = remembered(weights, text("norms {}", axis), find);
  return {l1, l2};
}

bool has_both_signs(const Weight& weights, int axis) {
  const auto find = [axis](const Tensor& elements) {
    return Statistic{find_both_signs(elements, axis) ? 1.0 : 0.0};
  };
  return remembered(weights, text("signs {}", axis), find)[0] != 0;
}

}  // namespace ingot
