// Chooses an activation's scale and zero point. For int8 it is MSE calibration: the range shrinks
// geometrically, trading clipping against rounding, and each channel's error is weighted by the weights that
// read it. Few samples understate the tails, so the distribution is extended with values that unseen data is
// likely to hold. An asymmetric range must win clearly, as its zero point has a cost at run time. fp8's
// relative error does not depend on the scale, so it takes the maximum with headroom.
#include "quant/encoding.h"

#include "base/elements.h"

namespace ingot::quant {
namespace {

/// Clipping errs in one direction, on the values that say the most, and more so on data yet unseen.
constexpr float cost_of_clipping = 4;
/// A float format loses nothing by leaving room for larger values than the samples had.
constexpr double fp8_headroom = 2;

using Channel = Statistics::Channel;

struct Side {
  double Channel::* extreme;
  double Channel::* next;
};

/// How far any channel may reach on one side by chance, unlike the few that stand out in sample after sample.
double ordinary_reach(const Statistics& statistics, Side side) {
  std::vector<double> magnitudes;
  for (const Channel& channel : statistics.channels) magnitudes.push_back(std::abs(channel.*side.extreme));
  const auto quantile = magnitudes.end() - 1 - std::ssize(magnitudes) / 100;
  std::nth_element(magnitudes.begin(), quantile, magnitudes.end());
  double reach = 0;
  for (const Channel& channel : statistics.channels) {
    if (std::abs(channel.*side.next) <= *quantile) reach = std::max(reach, std::abs(channel.*side.extreme));
  }
  constexpr double margin = 1.3;
  return margin * reach;
}

/// Values past a channel's extreme, each with the chance that as much data again would hold it. A channel
/// that has been quiet may jump as far as `furthest`.
std::vector<std::pair<double, double>> unseen_values(const Statistics& statistics, std::int64_t c, Side side,
                                                     double furthest) {
  // An extreme within this many standard deviations of the mean is a bound, not a tail.
  constexpr double least_tail = 2;
  const double mean = statistics.mean(c);
  const double extreme = statistics.channels[c].*side.extreme;
  const double reach = extreme - mean;
  // Zero is a common bound too.
  if (reach * extreme <= 0 ||
      reach * reach <= least_tail * least_tail * (statistics.mean_square(c) - mean * mean))
    return {};
  // A normal distribution's tail.
  std::vector<std::pair<double, double>> values = {{extreme + 0.1 * reach, 0.6},
                                                   {extreme + 0.3 * reach, 0.15}};
  // No channel is expected to outdo all the others by much. That finds a shared bound, such as SiLU's.
  for (auto& [value, chance] : values) {
    if (std::abs(extreme) < furthest) value = std::clamp(value, -furthest, furthest);
  }
  // Sparse activations have far longer tails. As one sample outdid the rest in another channel, so may the
  // next in this one.
  const std::int64_t other = (c + 1) % std::ssize(statistics.channels);
  const Channel& neighbour = statistics.channels[other];
  const double growth =
      (neighbour.*side.extreme - statistics.mean(other)) / (neighbour.*side.next - statistics.mean(other));
  if (growth > 1 && std::abs(extreme) < furthest)
    values.emplace_back(std::clamp(mean + growth * reach, -furthest, furthest), 0.5);
  return values;
}

Encoding unsigned_encoding(double low, double high, DType real) {
  const float scale = storable_scale((high - low) / 255, real);
  return {DType::u8, scale, static_cast<int>(std::min(std::round(-low / scale), 255.0))};
}

struct Candidate {
  Encoding encoding;
  double error;
  /// The share of the full range that it keeps.
  double share;
};

/// The best of `encode(share)` for shares from 1 downwards.
template <class Encode>
Candidate shrink(const Distribution& distribution, Encode encode) {
  constexpr double step = 0.94;
  constexpr double least_share = 0.02;
  constexpr double hopeless = 2;
  Candidate best = {encode(1.0), distribution.error(encode(1.0), cost_of_clipping), 1};
  for (double share = step; share > least_share; share *= step) {
    const double error = distribution.error(encode(share), cost_of_clipping);
    if (error < best.error) best = {encode(share), error, share};
    if (error >= hopeless * best.error) break;
  }
  return best;
}

}  // namespace

float storable_scale(double wanted, DType real) {
  if (!(wanted > 0)) return 1;
  const double least = real == DType::f16 ? 0x1p-24 : least_scale;
  return static_cast<float>(rounded_to(real, std::max(wanted, least), true));
}

void Distribution::add(const Statistics& statistics, const Smoothing& smoothing,
                       std::span<const double> importance) {
  if (statistics.picked.empty()) return;
  if (unit_ == 0) unit_ = std::max(*std::max_element(importance.begin(), importance.end()), 1e-300);
  const auto channels = static_cast<double>(statistics.channels.size());
  const auto add_value = [&](double value, std::int64_t channel, double share) {
    const float factor = smoothing.factor(channel);
    values_.push_back((static_cast<float>(value) - smoothing.shift(channel)) / factor);
    weights_.push_back(
        static_cast<float>(std::min(share * importance[channel] / unit_ * factor * factor, 1e20)));
    low_ = std::min(low_, values_.back());
    high_ = std::max(high_, values_.back());
  };
  const double picked_share = channels / static_cast<double>(statistics.picked.size());
  for (const Statistics::Element& element : statistics.picked)
    add_value(element.value, element.channel, picked_share);
  const double once = statistics.average(1);
  for (const Side side :
       {Side{&Channel::low, &Channel::next_low}, Side{&Channel::high, &Channel::next_high}}) {
    const double furthest = ordinary_reach(statistics, side);
    for (std::int64_t c = 0; c < std::ssize(statistics.channels); ++c) {
      // Picking misses the tails, so each extreme is taken to occur once in each sample.
      add_value(statistics.channels[c].*side.extreme, c, once * static_cast<double>(statistics.samples));
      largest_seen_ = std::max(largest_seen_, std::abs(values_.back()));
      for (const auto& [value, chance] : unseen_values(statistics, c, side, furthest))
        add_value(value, c, once * chance);
    }
  }
}

double Distribution::error(const Encoding& encoding, float clipping_cost) const {
  const float inverse = 1 / encoding.scale;
  const float* values = values_.data();
  const float* weights = weights_.data();
  const std::size_t count = values_.size();
  float sum = 0;
  if (is_float(encoding.stored)) {
#pragma omp simd reduction(+ : sum)
    for (std::size_t i = 0; i < count; ++i) {
      const float error = nearest_fp8(values[i] * inverse) - values[i] * inverse;
      sum += weights[i] * error * error;
    }
  } else {
    const auto lowest = static_cast<float>((encoding.stored == DType::u8 ? 0 : -128) - encoding.zero);
    const float highest = lowest + 255;
#pragma omp simd reduction(+ : sum)
    for (std::size_t i = 0; i < count; ++i) {
      const float steps = values[i] * inverse;
      const float held = std::min(std::max(steps, lowest), highest);
      const float error = nearest_integer(held) - steps;
      sum += weights[i] * error * error * (std::abs(error) > 0.5F ? clipping_cost : 1);
    }
  }
  return unit_ * sum * encoding.scale * encoding.scale;
}

Encoding covering_encoding(const Distribution& distribution, const EncodingRules& rules) {
  const double magnitude = distribution.largest_seen();
  return {rules.is_fp8 ? DType::f8e4m3fn : DType::i8,
          storable_scale(magnitude / (rules.is_fp8 ? largest_fp8 : 127), rules.real)};
}

Encoding best_encoding(const Distribution& distribution, const EncodingRules& rules) {
  const double low = distribution.low();
  const double high = distribution.high();
  const double magnitude = std::max(-low, high);
  if (rules.is_fp8)
    return {DType::f8e4m3fn,
            storable_scale(fp8_headroom * distribution.largest_seen() / largest_fp8, rules.real)};
  const auto top_shrunk = [&](double bottom) {
    return shrink(distribution,
                  [&](double share) { return unsigned_encoding(bottom, high * share, rules.real); });
  };
  if (low == 0) return top_shrunk(0).encoding;

  const Candidate symmetric = shrink(distribution, [&](double share) {
    return Encoding{DType::i8, storable_scale(magnitude * share / 127, rules.real)};
  });
  if (!rules.allows_zero_point) return symmetric.encoding;
  const double top = high * top_shrunk(low).share;
  const Candidate shifted =
      shrink(distribution, [&](double share) { return unsigned_encoding(low * share, top, rules.real); });
  constexpr double worthwhile = 0.85;
  return shifted.error < worthwhile * symmetric.error ? shifted.encoding : symmetric.encoding;
}

}  // namespace ingot::quant
