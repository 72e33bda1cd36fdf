#pragma once

#include <utility>

#include "targets/cpu/simd/math.h"

// Folds of a window's taps, a vector of channels at a time, that keep several pixels' totals in registers.
namespace ingot::cpu {
namespace {

template <int Count>
INGOT_INLINE void unrolled(auto body) {
  [&]<int... I>(std::integer_sequence<int, I...>) __attribute__((always_inline)) {
    (body(std::integral_constant<int, I>{}), ...);
  }(std::make_integer_sequence<int, Count>{});
}

/// Lane i takes lane i ^ Flip.
template <int Flip, int... I>
INGOT_INLINE Floats swap_lanes(Floats x, std::integer_sequence<int, I...>) {
  return __builtin_shufflevector(x, x, (I ^ Flip)...);
}

/// Lane i of total j belongs to channel i ^ j, so lanes move only once, after the last tap.
template <int Group>
struct WeightedSum {
  static constexpr int totals = Group;
  static constexpr float identity = 0;
  INGOT_INLINE static Floats step(Floats total, Floats x, const float* weights) {
    return total + x * load(weights);
  }
};

struct PlainSum {
  static constexpr int totals = 1;
  static constexpr float identity = 0;
  INGOT_INLINE static Floats step(Floats total, Floats x, const float*) { return total + x; }
};

struct Largest {
  static constexpr int totals = 1;
  static constexpr float identity = -infinity;
  INGOT_INLINE static Floats step(Floats total, Floats x, const float*) { return larger(total, x); }
};

template <class Fold, int Pixels>
INGOT_INLINE void fold_pixels(const WindowCall& call, std::int64_t pixel) {
  const std::int64_t stride = call.pixel_stride;
  const std::int64_t out_stride = call.out_stride;
  const std::int64_t weights_stride = call.weights_stride;
  for_each_vector(call.channels, [&](std::int64_t channel) __attribute__((always_inline)) {
    Floats totals[Pixels][Fold::totals];
    const auto for_each_total = [](auto body) __attribute__((always_inline)) {
      unrolled<Pixels * Fold::totals>([&](auto n) __attribute__((always_inline)) {
        body(n / Fold::totals, std::integral_constant<int, n % Fold::totals>{});
      });
    };
    for_each_total([&](int i, int j)
                       __attribute__((always_inline)) { totals[i][j] = splat(Fold::identity); });
    for (const Tap* tap = call.taps; tap != call.taps + call.tap_count; ++tap) {
      const float* in = tap->pixels + pixel * stride + channel;
      const float* weights = tap->weights + channel;
      for_each_total([&](int i, int j) __attribute__((always_inline)) {
        totals[i][j] = Fold::step(totals[i][j], load(in + i * stride), weights + j * weights_stride);
      });
    }
    float* out = call.out + pixel * out_stride + channel;
    for_each_total([&](int i, auto j) __attribute__((always_inline)) {
      if (j > 0) totals[i][0] += swap_lanes<j>(totals[i][j], std::make_integer_sequence<int, lanes>{});
      if (j == Fold::totals - 1) store(out + i * out_stride, totals[i][0]);
    });
  });
}

template <class Fold>
void fold_window(const WindowCall& call) {
  constexpr int spare_registers = lanes == 16 ? 24 : 12;
  constexpr int most = spare_registers / Fold::totals < 6 ? spare_registers / Fold::totals : 6;
  std::int64_t pixel = 0;
  for (; pixel + most <= call.pixels; pixel += most) fold_pixels<Fold, most>(call, pixel);
  if constexpr (most > 3) {
    for (; pixel + 2 <= call.pixels; pixel += 2) fold_pixels<Fold, 2>(call, pixel);
  }
  for (; pixel < call.pixels; ++pixel) fold_pixels<Fold, 1>(call, pixel);
}

template <int Group = 1>
WindowRoutine weigh_taps(std::int64_t group) {
  if (group == Group) return fold_window<WeightedSum<Group>>;
  constexpr int widest_group = lanes == 16 ? 8 : lanes;
  if constexpr (Group < widest_group) return weigh_taps<2 * Group>(group);
  return nullptr;
}

WindowRoutine pool_taps(Combine combine) {
  return combine == Combine::sum   ? fold_window<PlainSum>
         : combine == Combine::max ? fold_window<Largest>
                                   : nullptr;
}

}  // namespace
}  // namespace ingot::cpu
