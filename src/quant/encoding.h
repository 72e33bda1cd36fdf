#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <span>

#include "quant/statistics.h"

namespace ingot::quant {

constexpr float largest_fp8 = 448;

/// Rounds to a whole number, ties to even, for magnitudes under 2^22.
inline float nearest_integer(float value) { return (value + 0x1.8p23F) - 0x1.8p23F; }

/// Rounds to float8e4m3fn, saturating.
inline float nearest_fp8(float value) {
  const float magnitude = std::min(std::abs(value), largest_fp8);
  const auto power = std::bit_cast<float>(std::bit_cast<std::uint32_t>(magnitude) & 0x7f800000U);
  // Adding this leaves three bits of the mantissa.
  const float pusher = std::max(power, 0x1p-6F) * 0x1p20F;
  return std::copysign((magnitude + pusher) - pusher, value);
}

/// The product of two scales must still be a normal float32.
constexpr double least_scale = 0x1p-60;

/// A positive scale near `wanted` that `real` holds exactly; 1 if nothing is to be encoded.
float storable_scale(double wanted, DType real);

/// real value = (stored value - zero) * scale
struct Encoding {
  DType stored = DType::i8;
  float scale = 1;
  int zero = 0;
};

/// Weighted values that stand for one or more tensors.
class Distribution {
 public:
  /// Adds a smoothed tensor. An error in its channel c, before smoothing, counts `importance[c]` times.
  void add(const Statistics& statistics, const Smoothing& smoothing, std::span<const double> importance);

  /// The expected squared error of one element from each channel, summed with their importance. An error
  /// from clipping counts `clipping_cost` times.
  double error(const Encoding& encoding, float clipping_cost = 1) const;
  /// The extremes, widened to hold zero and what other data is likely to reach.
  float low() const { return low_; }
  float high() const { return high_; }
  float largest_seen() const { return largest_seen_; }

 private:
  std::vector<float> values_;
  std::vector<float> weights_;
  /// Keeps the weights within a float's range.
  double unit_ = 0;
  float low_ = 0;
  float high_ = 0;
  float largest_seen_ = 0;
};

struct EncodingRules {
  bool is_fp8 = false;
  /// The type of the tensor, and so of its scale.
  DType real = DType::f32;
  bool allows_zero_point = true;
};

/// The symmetric encoding that just holds the largest magnitude.
Encoding covering_encoding(const Distribution& distribution, const EncodingRules& rules);
/// The encoding of least error.
Encoding best_encoding(const Distribution& distribution, const EncodingRules& rules);

}  // namespace ingot::quant
