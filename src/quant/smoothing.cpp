// Activation smoothing, in the manner of SmoothQuant, with a shift for each channel as well. A few outlier
// channels would set the one scale that a whole activation shares. As x W = ((x - z) / s) (s W) + z W,
// dividing channel c by s[c] moves its range into the weights, and its offset z[c] into the bias. No one
// migration strength suits every layer, so several are tried, and judged by the estimated error of the
// activation and the weights together.
#include "quant/smoothing.h"

#include "base/elements.h"

namespace ingot::quant {
namespace {

/// Candidates are judged on this many output channels of each matrix.
constexpr std::int64_t judged_outputs = 64;
/// Smoothing may cost a multiply and an add for each element, so it must leave at most this of the squared
/// error.
constexpr double worthwhile = 0.8;
/// Keeps a channel that the samples barely used from being magnified without bound.
constexpr double least_share_of_typical = 0.25;
/// Where the channels' own ranges are too unsteady to trust, only those past one of these quantiles are
/// scaled.
constexpr double outlier_quantiles[] = {0.9, 0.99};

class Judge {
 public:
  Judge(const Statistics& input, const std::vector<Weights>& readers, const EncodingRules& rules)
      : input_(input), rules_(rules), importance_(input.channels.size()) {
    for (const Weights& reader : readers) {
      const std::vector<double> part =
          channel_importance(readers_.emplace_back(some_outputs(reader, judged_outputs)));
      for (std::size_t c = 0; c < part.size(); ++c) importance_[c] += part[c];
    }
  }

  double error(const Smoothing& smoothing) const {
    Distribution distribution;
    distribution.add(input_, smoothing, importance_);
    double sum = distribution.error(best_encoding(distribution, rules_));
    for (const Weights& reader : readers_)
      sum += quantize_weights(reader, input_, smoothing, {rules_.is_fp8}).error;
    return sum;
  }

  /// With `strength` 1 the channels' ranges become equal, and with 0 the weights' do.
  std::vector<float> factors(double strength, const std::vector<float>& shifts) const {
    const std::vector<double> ranges = relative(ranges_around(shifts), 0.5, least_share_of_typical);
    std::vector<double> result = relative(importance_, 0.5, least_share_of_typical);
    for (std::size_t c = 0; c < ranges.size(); ++c)
      result[c] = std::pow(ranges[c], strength) / std::pow(result[c], (1 - strength) / 2);
    return storable(result);
  }

  /// Brings the widest channels down to the range at this quantile, or by `strength` part of the way.
  std::vector<float> outlier_factors(double quantile, double strength) const {
    std::vector<double> result = relative(ranges_around(std::vector<float>(importance_.size())), quantile, 1);
    for (double& factor : result) factor = std::pow(factor, strength);
    return storable(result);
  }

 private:
  std::vector<double> ranges_around(const std::vector<float>& shifts) const {
    std::vector<double> ranges;
    for (std::size_t c = 0; c < shifts.size(); ++c)
      ranges.push_back(std::max(input_.channels[c].high - shifts[c], shifts[c] - input_.channels[c].low));
    return ranges;
  }

  /// It is the reciprocals that the model stores.
  std::vector<float> storable(const std::vector<double>& factors) const {
    std::vector<float> result;
    for (const double factor : factors) result.push_back(1 / storable_scale(1 / factor, rules_.real));
    return result;
  }

  /// As multiples, of at least `least`, of the one at this quantile.
  static std::vector<double> relative(std::vector<double> values, double quantile, double least) {
    std::vector<double> sorted = values;
    const auto unit =
        sorted.begin() + static_cast<std::ptrdiff_t>(quantile * static_cast<double>(sorted.size() - 1));
    std::nth_element(sorted.begin(), unit, sorted.end());
    for (double& value : values) value = *unit > 0 ? std::max(value / *unit, least) : 1;
    return values;
  }

  const Statistics& input_;
  EncodingRules rules_;
  std::vector<Weights> readers_;
  std::vector<double> importance_;
};

/// Integers are as fine everywhere in their range, and floats are finest near zero.
std::vector<float> centers(const Statistics& input, const EncodingRules& rules) {
  std::vector<float> result;
  for (std::int64_t c = 0; c < std::ssize(input.channels); ++c) {
    const double center = rules.is_fp8 ? input.mean(c) : (input.channels[c].low + input.channels[c].high) / 2;
    result.push_back(static_cast<float>(rounded_to(rules.real, center)));
  }
  return result;
}

}  // namespace

Smoothing choose_smoothing(const Statistics& input, const std::vector<Weights>& readers,
                           const EncodingRules& rules) {
  // The ranges of single channels mean little until each has had this many values.
  constexpr std::int64_t fewest_rows = 64;
  if (input.elements < fewest_rows * std::ssize(input.channels)) return {};
  const Judge judge(input, readers, rules);
  Smoothing best;
  double least = worthwhile * judge.error(best);
  const auto offer = [&](Smoothing candidate) {
    const double error = judge.error(candidate);
    if (!(error < least)) return;
    least = error;
    best = std::move(candidate);
  };
  const std::vector<float> shifts = centers(input, rules);
  offer({shifts, {}});
  if (rules.is_fp8) return best;
  for (const double quantile : outlier_quantiles) {
    for (const double strength : {0.5, 0.75, 1.0}) offer({{}, judge.outlier_factors(quantile, strength)});
  }
  for (const double strength : {0.4, 0.6, 0.8}) {
    offer({{}, judge.factors(strength, std::vector<float>(shifts.size()))});
    offer({shifts, judge.factors(strength, shifts)});
  }
  return best;
}

}  // namespace ingot::quant
