// Mixed precision under an error budget, by sensitivity analysis. If quantizing every layer misses
// `max_error`, each layer is quantized alone and ranked by the error that this causes at the model's outputs.
// A binary search then finds how many of the least harmful layers fit the budget. That takes n + log n trials
// rather than a greedy search's n^2, and assumes that the error grows with the count; the result is always
// one that was measured to pass.
#include <algorithm>
#include <cmath>

#include "base/check.h"
#include "quant/scheme.h"

namespace ingot::quant {
namespace {

constexpr double infinity = std::numeric_limits<double>::infinity();

std::vector<double> elements_of(const Datum& datum) {
  if (const auto* tensor = std::get_if<Tensor>(&datum)) return tensor->to_doubles();
  std::vector<double> all;
  if (const auto* sequence = std::get_if<std::vector<Tensor>>(&datum)) {
    for (const Tensor& item : *sequence) {
      const std::vector<double> part = item.to_doubles();
      all.insert(all.end(), part.begin(), part.end());
    }
  }
  return all;
}

/// The mean error by the job's metric and then, since a metric such as top-1 agreement often ties, the mean
/// relative error.
using Score = std::pair<double, double>;

class Examiner {
 public:
  Examiner(const Model& model, const Scheme& scheme, const Job& job) : samples_(scheme.kept), job_(job) {
    Options options = job.options;
    options.precision = Precision::fp32;
    options.keep_float.clear();
    SampleRunner runner(job.compile, model, options);
    for (const Inputs& sample : samples_) references_.push_back(runner.run(sample));
  }

  /// On at most `count` samples.
  Score score(const Quantized& trial, std::size_t count) {
    job_.report_progress("measuring layers", trials_++);
    Options options = job_.options;
    options.keep_float = trial.keep_float;
    SampleRunner runner(job_.compile, trial.model, options);
    count = std::min(count, samples_.size());
    Score mean;
    for (std::size_t i = 0; i < count; ++i) {
      const Outputs outputs = runner.run(samples_[i]);
      const double relative = relative_error(references_[i], outputs);
      const double error = job_.settings.metric ? job_.settings.metric(references_[i], outputs) : relative;
      mean.first += (std::isnan(error) ? infinity : error) / static_cast<double>(count);
      mean.second += relative / static_cast<double>(count);
    }
    return mean;
  }

  Quantized measured(Quantized trial) {
    trial.error = score(trial, samples_.size()).first;
    return trial;
  }

 private:
  const std::vector<Inputs>& samples_;
  const Job& job_;
  std::vector<Outputs> references_;
  std::int64_t trials_ = 0;
};

/// The candidates, by the harm that each does alone, least first.
std::vector<int> ranked_by_harm(const Scheme& scheme, Examiner& examiner, const Job& job) {
  // A layer that reads or writes the state shows its harm only some steps into a stream.
  const std::size_t ranking_samples = job.has_state() ? 8 : 2;
  std::vector<std::pair<Score, int>> harms;
  for (const int layer : scheme.candidates())
    harms.emplace_back(examiner.score(scheme.apply({layer}), ranking_samples), layer);
  std::sort(harms.begin(), harms.end());
  std::vector<int> order;
  for (const auto& harm : harms) order.push_back(harm.second);
  return order;
}

}  // namespace

double relative_error(const Outputs& reference, const Outputs& actual) {
  double worst = 0;
  for (std::size_t output = 0; output < reference.size(); ++output) {
    const std::vector<double> wanted = elements_of(reference[output].second);
    const std::vector<double> got = elements_of(actual[output].second);
    if (wanted.size() != got.size()) return infinity;
    double difference = 0;
    double size = 0;
    for (std::size_t i = 0; i < wanted.size(); ++i) {
      if (!std::isfinite(wanted[i])) continue;
      difference += (got[i] - wanted[i]) * (got[i] - wanted[i]);
      size += wanted[i] * wanted[i];
    }
    if (std::isnan(difference)) return infinity;
    worst = std::max(worst, std::sqrt(size > 0 ? difference / size : difference));
  }
  return worst;
}

Quantized fit_budget(const Model& model, const Scheme& scheme, const Job& job) {
  const double budget = *job.settings.max_error;
  Examiner examiner(model, scheme, job);
  std::vector<int> order = scheme.candidates();
  const auto lowering_first = [&](std::int64_t count) {
    return examiner.measured(scheme.apply({order.begin(), order.begin() + count}));
  };
  if (Quantized whole = lowering_first(std::ssize(order)); *whole.error <= budget) return whole;

  Quantized best = lowering_first(0);
  if (*best.error > budget)
    fail<OptionError>("max_error is {}, but the error is {:.3g} even with every layer in float", budget,
                      *best.error);
  order = ranked_by_harm(scheme, examiner, job);
  for (std::int64_t passing = 0, failing = std::ssize(order); failing - passing > 1;) {
    const std::int64_t count = (passing + failing) / 2;
    Quantized trial = lowering_first(count);
    const bool passes = *trial.error <= budget;
    (passes ? passing : failing) = count;
    if (passes) best = std::move(trial);
  }
  return best;
}

}  // namespace ingot::quant
