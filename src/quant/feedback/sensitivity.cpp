// Sensitivity analysis with one compile. A layer's own error says little of its harm, since later layers may
// magnify it a hundredfold. So the float model is given a switch for each rounding, and runs with all off,
// all on, and then each on alone. The squares of those errors add up, near enough, which ranks the roundings.
#include "quant/feedback/sensitivity.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <numeric>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "base/log.h"
#include "ingot/error.h"
#include "ingot/model_builder.h"
#include "model/graph_order.h"
#include "quant/calibration.h"
#include "quant/scheme.h"

namespace ingot::quant {
namespace {

constexpr int opset = 13;
/// Of the activations' rounding. With that of the weights, it is about a twentieth.
constexpr double tolerated_error = 0.045;
/// Layers stay in float only if that leaves at most this of the error, and they do at most this of the work.
constexpr double worthwhile = 0.5;
constexpr double most_work = 0.25;
/// Samples are run until the layers have read this many rows, such as tokens.
constexpr double enough_rows = 1024;
constexpr std::size_t most_samples = 16;

/// `x`, as its readers will see it if `is_on`.
std::string switched(ModelBuilder& b, const std::string& x, const RoundedInput& input,
                     const std::string& is_on) {
  const std::int64_t channels = std::ssize(input.statistics.channels);
  std::vector<double> shifts;
  std::vector<double> steps;
  for (std::int64_t c = 0; c < channels; ++c) {
    shifts.push_back(input.smoothing.shift(c));
    steps.push_back(input.smoothing.factor(c) * input.encoding.scale);
  }
  const std::string shift = b.constant(Tensor::from_doubles(DType::f32, {channels}, shifts));
  const std::string step = b.constant(Tensor::from_doubles(DType::f32, {channels}, steps));
  const int lowest = (input.encoding.stored == DType::u8 ? 0 : INT8_MIN) - input.encoding.zero;
  const std::string exact =
      b.node("Div", {b.node("Sub", {b.node("Cast", {x}, {{"to", DType::f32}}), shift}), step});
  const std::string codes = b.node("Clip", {b.node("Round", {exact}), b.scalar(lowest, DType::f32),
                                            b.scalar(lowest + UINT8_MAX, DType::f32)});
  const std::string rounded = b.node("Add", {b.node("Mul", {codes, step}), shift});
  return b.node("Where", {is_on, b.node("Cast", {rounded}, {{"to", input.statistics.dtype}}), x});
}

class Trials {
 public:
  Trials(const Model& model, const std::vector<RoundedInput>& inputs, const FirstSamples& samples,
         const Job& job)
      : job_(job), count_(std::ssize(inputs)) {
    ModelBuilder b(model, opset);
    switches_ = b.input(b.fresh("switches"), DType::i32, {count_});
    double rows = 0;
    for (std::int64_t i = 0; i < count_; ++i) {
      const RoundedInput& input = inputs[i];
      const std::string x = b.graph().nodes[input.readers[0]].inputs[0];
      const std::string number = b.node("Gather", {switches_, b.integers({i})});
      const std::string seen = switched(b, x, input, b.node("Greater", {number, b.scalar(0, DType::i32)}));
      for (const std::size_t reader : input.readers) b.graph().nodes[reader].inputs[0] = seen;
      rows = std::max(rows, 1 / input.statistics.average(static_cast<double>(input.statistics.samples)));
    }
    Model rewired = b.build();
    sort_nodes(rewired.graph);
    Options options = probing_options(model, job);
    options.outputs = job.options.outputs;
    runner_.emplace(job.compile, std::move(rewired), options);
    for (const auto& [sample, counts] : samples.all()) {
      if (samples_.size() == most_samples || static_cast<double>(samples_.size()) * rows >= enough_rows)
        break;
      samples_.push_back(&sample);
      references_.push_back(run(sample, 0, 0));
    }
  }

  /// The mean square of the outputs' relative error, with the roundings from `first` up to `end` on.
  double harm(std::int64_t first, std::int64_t end) {
    job_.report_progress("measuring layers", trials_++);
    double sum = 0;
    for (std::size_t i = 0; i < samples_.size(); ++i)
      sum += std::pow(relative_error(references_[i], run(*samples_[i], first, end)), 2);
    return sum / static_cast<double>(samples_.size());
  }

 private:
  Outputs run(Inputs sample, std::int64_t first, std::int64_t end) {
    const Tensor switches = Tensor::zeros(DType::i32, {count_});
    std::fill(switches.data_as<std::int32_t>() + first, switches.data_as<std::int32_t>() + end, 1);
    sample[switches_] = switches;
    return runner_->run(std::move(sample));
  }

  const Job& job_;
  std::int64_t count_;
  std::string switches_;
  std::optional<SampleRunner> runner_;
  std::vector<const Inputs*> samples_;
  std::vector<Outputs> references_;
  std::int64_t trials_ = 0;
};

}  // namespace

std::vector<std::size_t> most_harmful(const Model& model, const std::vector<RoundedInput>& inputs,
                                      const FirstSamples& samples, const Job& job) try {
  // A convolutional network's error is spread over its convolutions, so its classifier is not worth a
  // compile.
  double share = 0;
  for (const RoundedInput& input : inputs) share += input.share_of_work;
  const auto is_light = [](const RoundedInput& input) { return input.share_of_work <= most_work; };
  if (share <= most_work || std::ranges::none_of(inputs, is_light)) return {};
  Trials trials(model, inputs, samples, job);
  const double whole = trials.harm(0, std::ssize(inputs));
  if (!std::isfinite(whole) || whole <= tolerated_error * tolerated_error) return {};
  std::vector<double> harms;
  for (std::int64_t i = 0; i < std::ssize(inputs); ++i) harms.push_back(trials.harm(i, i + 1));
  const double sum = std::accumulate(harms.begin(), harms.end(), 0.0);
  if (!std::isnormal(sum)) return {};

  std::vector<std::size_t> order(inputs.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](std::size_t i) { return -harms[i]; });
  std::vector<std::size_t> chosen;
  double left = 1;
  double work = 0;
  for (const std::size_t i : order) {
    const bool suffices =
        left <= worthwhile * worthwhile && left * whole <= tolerated_error * tolerated_error;
    if (suffices || (work += inputs[i].share_of_work) > most_work) break;
    chosen.push_back(i);
    left -= harms[i] / sum;
  }
  return left <= worthwhile * worthwhile ? chosen : std::vector<std::size_t>();
} catch (const InputError& error) {
  // A rounded value may become an index that is out of range.
  log_at(LogLevel::info, "the harm of each layer cannot be measured: {}", error.what());
  return {};
}

}  // namespace ingot::quant
