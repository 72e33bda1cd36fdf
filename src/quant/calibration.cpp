// Calibration: runs the samples through the float model and gathers statistics of its activations. Reductions
// are appended to the model itself, so activations stay on the device and only per-channel ranges and moments
// reach the host. A few thousand evenly scattered elements of each sample stand in for a histogram: they need
// no range fixed in advance, so one pass serves, and each keeps its channel, so that any smoothing can be
// judged on them afterwards.
#include "quant/calibration.h"

#include <algorithm>
#include <cmath>

#include "base/check.h"
#include "ingot/model_builder.h"

namespace ingot::quant {
namespace {

using Detail = Probe::Detail;

/// Element i of those that a sample sends to the host is number i * `scatter` modulo the tensor's size. As
/// a prime larger than most sizes, it reaches every channel equally, and no element twice.
constexpr std::int64_t scatter = 2654435761;
constexpr std::int64_t picked_from_sample = 8192;
constexpr std::int64_t most_picked = 4 * picked_from_sample;

/// With an error budget, the first few samples and then every fourth are copied. The latter do not count
/// towards the ranges, so the error is also measured on data that they were not fitted to.
constexpr std::int64_t holding_period = 4;
constexpr std::size_t most_kept = 8;
/// A stream can skip no sample, and its error may build up in the state, so a longer run of it is copied.
constexpr std::size_t most_kept_of_stream = 32;

/// The model, with outputs that reduce each probed value where it lives.
class ProbeModel {
 public:
  explicit ProbeModel(Model source)
      : original_nodes_(source.graph.nodes.size()), builder_(without_outputs(std::move(source)), 18) {
    std::vector<std::int64_t> positions(picked_from_sample);
    for (std::int64_t i = 0; i < picked_from_sample; ++i) positions[i] = i * scatter;
    positions_ = builder_.integers(positions);
  }

  /// Adds the outputs that `Readings` describes.
  void watch(const Probe& probe) {
    const std::string flat = add("Reshape", {probe.value, builder_.integers({-1})});
    const std::string zero = builder_.integers({0});
    output(add("Slice", {flat, zero, zero}));
    std::string wide = add("Cast", {probe.value}, {{"to", DType::f32}});
    if (probe.detail == Detail::magnitude) {
      // An Abs would be fused with what makes the value, and be stored beside it.
      output(add("ReduceMin", {wide}));
      return output(add("ReduceMax", {wide}));
    }

    output(add("Shape", {probe.value}));
    Names operands = {wide};
    if (probe.channels > 1) {
      std::vector<std::int64_t> axes = {0};
      for (int axis = 0; axis < probe.spatial_axes; ++axis) axes.push_back(2 + axis);
      if (probe.spatial_axes == 0) wide = add("Reshape", {wide, builder_.integers({-1, probe.channels})});
      operands = {wide, builder_.integers(axes)};
    }
    for (const char* reduction : {"ReduceMin", "ReduceMax", "ReduceSum", "ReduceSumSquare"})
      output(add(reduction, operands));
    if (probe.detail != Detail::full) return;
    const std::string size = add("Shape", {flat});
    const std::string modulus = add("Max", {size, builder_.integers({1})});
    output(add("Gather", {flat, add("Mod", {add("Slice", {positions_, zero, size}), modulus})}));
  }

  /// Adds outputs that cost nothing, but have all of the model check a sample's sizes.
  Model take(const std::vector<ValueInfo>& original_outputs) {
    for (const ValueInfo& info : original_outputs) {
      if (info.dtype && !info.is_sequence && !info.is_optional) output(add("Shape", {info.name}));
    }
    Model model = builder_.build();
    reduce_promptly(model.graph.nodes);
    return model;
  }

 private:
  /// Moves each added node up to just after what it reads, so that no value is held only to be watched.
  void reduce_promptly(std::vector<ModelNode>& nodes) const {
    std::vector<std::vector<ModelNode>> runs(original_nodes_ + 1);
    std::unordered_map<std::string, std::size_t> run_of;
    for (std::size_t i = 0; i < nodes.size(); ++i) {
      std::size_t run = i < original_nodes_ ? i + 1 : 0;
      for (const std::string& input : nodes[i].inputs) run = std::max(run, run_of[input]);
      for (const std::string& output : nodes[i].outputs) run_of[output] = run;
      runs[run].push_back(std::move(nodes[i]));
    }
    nodes.clear();
    for (std::vector<ModelNode>& run : runs) std::ranges::move(run, std::back_inserter(nodes));
  }

  std::string add(const char* op_type, Names inputs, ModelBuilder::Attributes attributes = {}) {
    return builder_.node(op_type, std::move(inputs), std::move(attributes), "calibration");
  }
  void output(const std::string& value) { builder_.output(value); }

  std::size_t original_nodes_;
  ModelBuilder builder_;
  std::string positions_;
};

/// What one sample shows of one probe.
struct Readings {
  DType dtype = DType::f32;
  Extents shape;
  std::vector<double> lows, highs, sums, squares, picked;

  /// Consumes the probe's outputs.
  Readings(const Probe& probe, Outputs::const_iterator& output) {
    const auto next = [&] { return std::get<Tensor>((output++)->second).to_host(); };
    dtype = std::get<Tensor>((output++)->second).dtype();
    if (probe.detail == Detail::magnitude) {
      const double low = next().to_doubles()[0];
      highs = {std::max(-low, next().to_doubles()[0])};
      lows = sums = squares = {0};
      return;
    }
    shape = next().to_integers();
    for (std::vector<double>* values : {&lows, &highs, &sums, &squares}) *values = next().to_doubles();
    if (probe.detail == Detail::full) picked = next().to_doubles();
  }

  std::int64_t elements(std::size_t first_axis = 0) const {
    std::int64_t count = 1;
    for (std::size_t axis = first_axis; axis < shape.size(); ++axis) count *= shape[axis];
    return count;
  }
  bool is_finite() const {
    return std::all_of(squares.begin(), squares.end(), [](double sum) { return std::isfinite(sum); });
  }
};

void pick(Statistics& statistics, const Probe& probe, const Readings& readings) {
  const std::int64_t size = readings.elements();
  const std::int64_t run = readings.elements(readings.shape.size() - probe.spatial_axes);
  const std::int64_t count = std::ssize(readings.picked);
  // Consecutive picks cover the channels evenly, which every other one would not.
  const std::int64_t taken = divide_up(count, statistics.stride);
  for (std::int64_t n = 0; n < taken; ++n) {
    const std::int64_t i = (n + statistics.samples * taken) % count;
    const auto channel = static_cast<std::int32_t>(i * scatter % size / run % probe.channels);
    statistics.picked.push_back({static_cast<float>(readings.picked[i]), channel});
  }
  if (std::ssize(statistics.picked) <= most_picked) return;
  std::size_t kept = 0;
  for (std::size_t i = 0; i < statistics.picked.size(); ++i) {
    if (__builtin_parityll(i) == 0) statistics.picked[kept++] = statistics.picked[i];
  }
  statistics.picked.resize(kept);
  statistics.stride *= 2;
}

void accumulate(Statistics& statistics, const Probe& probe, const Readings& readings) {
  statistics.dtype = readings.dtype;
  statistics.channels.resize(probe.channels);
  if (readings.elements() == 0) return;
  if (std::ssize(readings.highs) != probe.channels)
    fail<InputError>("the value '{}' has {} channels, but its layer takes {}", probe.value,
                     readings.highs.size(), probe.channels);
  for (std::int64_t c = 0; c < probe.channels; ++c) {
    Statistics::Channel& channel = statistics.channels[c];
    const double low = readings.lows[c];
    const double high = readings.highs[c];
    if (statistics.samples == 0) channel = {low, high, low, high};
    const double lesser_low = std::fmax(channel.low, low);
    const double lesser_high = std::fmin(channel.high, high);
    channel.next_low = statistics.samples > 1 ? std::fmin(channel.next_low, lesser_low) : lesser_low;
    channel.next_high = statistics.samples > 1 ? std::fmax(channel.next_high, lesser_high) : lesser_high;
    channel.low = std::fmin(channel.low, low);
    channel.high = std::fmax(channel.high, high);
    channel.sum += readings.sums[c];
    channel.squares += readings.squares[c];
  }
  pick(statistics, probe, readings);
  if (readings.elements() > statistics.largest_elements) {
    statistics.largest_elements = readings.elements();
    statistics.shape = readings.shape;
  }
  statistics.elements += readings.elements();
  ++statistics.samples;
}

class Calibrator {
 public:
  Calibrator(const Model& model, const std::vector<Probe>& probes, const Job& job) : job_(job) {
    for (const ValueInfo& input : model.graph.inputs) {
      if (!input.is_sequence && !input.is_optional && is_float(input.dtype.value_or(DType::f32)))
        inputs_.push_back({.value = input.name, .detail = Detail::moments});
    }
    for (const Probe& probe : probes) result_.statistics.try_emplace(probe);
    ProbeModel probed(model);
    for (const Probe& probe : inputs_) probed.watch(probe);
    for (const auto& entry : result_.statistics) probed.watch(entry.first);
    runner_.emplace(job.compile, probed.take(model.graph.outputs), probing_options(model, job));
  }

  /// Returns whether the sample counts, rather than being held out.
  bool add(const Inputs& sample, std::int64_t number) {
    const Outputs outputs = runner_->run(sample);
    auto output = outputs.begin();
    const std::string culprit = check_inputs(output);
    const bool is_held_out = quant::is_held_out(number);
    const bool is_wanted = job_.has_state()
                               ? result_.kept.size() < most_kept_of_stream
                               : result_.kept.size() < most_kept && (is_held_out || number < holding_period);
    const bool is_kept = job_.settings.max_error && is_wanted;
    if (is_kept) result_.kept.push_back(copy_to_host(sample));
    for (auto& [probe, statistics] : result_.statistics) {
      const Readings readings(probe, output);
      if (!readings.is_finite())
        fail<InputError>("the value '{}' is not finite, or is too large to quantize{}", probe.value, culprit);
      if (!is_kept || !is_held_out) accumulate(statistics, probe, readings);
    }
    return !is_kept || !is_held_out;
  }

  Calibration take() { return std::move(result_); }

 private:
  /// Rejects NaN. An infinity may be a mask, so it is only described, in case it does harm.
  std::string check_inputs(Outputs::const_iterator& output) const {
    std::string culprit;
    for (const Probe& probe : inputs_) {
      const Readings readings(probe, output);
      if (std::isnan(readings.squares[0])) fail<InputError>("input '{}' holds NaN", probe.value);
      if (!readings.is_finite())
        culprit += text("; input '{}' spans {} to {}", probe.value, readings.lows[0], readings.highs[0]);
    }
    return culprit;
  }

  const Job& job_;
  std::vector<Probe> inputs_;
  std::optional<SampleRunner> runner_;
  Calibration result_;
};

}  // namespace

bool is_held_out(std::int64_t sample) { return sample % holding_period == holding_period - 1; }

Inputs copy_to_host(Inputs sample) {
  const auto detach = [](Tensor& tensor) {
    const Tensor own = Tensor::empty(tensor.dtype(), tensor.shape());
    copy(tensor, own);
    tensor = own;
  };
  for (auto& entry : sample) {
    if (auto* tensor = std::get_if<Tensor>(&entry.second)) detach(*tensor);
    if (auto* sequence = std::get_if<std::vector<Tensor>>(&entry.second))
      std::for_each(sequence->begin(), sequence->end(), detach);
  }
  return sample;
}

Model without_outputs(Model model) {
  model.graph.outputs.clear();
  return model;
}

Options probing_options(const Model& model, const Job& job) {
  Options options = job.options;
  options.precision = Precision::fp32;
  options.replay = Replay::off;
  options.outputs.clear();
  options.keep_float.clear();
  options.io_types.clear();
  const auto keep_type = [&](const std::string& name) {
    if (const auto type = job.options.io_types.find(name); type != job.options.io_types.end())
      options.io_types.insert(*type);
  };
  for (const ValueInfo& input : model.graph.inputs) keep_type(input.name);
  for (const auto& [input, output] : options.state) keep_type(output);
  return options;
}

Calibration calibrate(const Model& model, const std::vector<Probe>& probes, const Job& job,
                      const Observer& observe) {
  Calibrator calibrator(model, probes, job);
  for (std::int64_t number = 0;; ++number) {
    job.report_progress("calibrating", number);
    try {
      const std::optional<Inputs> sample = job.settings.next_sample();
      if (!sample && number > 0) return calibrator.take();
      if (!sample) break;
      const bool counts = calibrator.add(*sample, number);
      if (observe && (counts || job.has_state())) observe(*sample, counts);
    } catch (const InputError& error) {
      fail<InputError>("calibration sample {}: {}", number, error.what());
    }
  }
  Names inputs;
  for (const ValueInfo& input : model.graph.inputs) {
    if (!job.options.state.contains(input.name)) inputs.push_back(input.name);
  }
  fail<InputError>("calibration has no samples, but needs at least one, with the inputs '{}'",
                   join(inputs, "', '"));
}

}  // namespace ingot::quant
