#pragma once

#include <compare>

#include "quant/job.h"
#include "quant/statistics.h"

namespace ingot::quant {

/// A value to watch, and how to divide it into channels.
struct Probe {
  enum class Detail : std::uint8_t {
    /// Only the largest magnitude, as `high`.
    magnitude,
    /// Ranges and moments, but no picked elements.
    moments,
    full,
  };

  std::string value;
  /// 1 for the whole tensor.
  std::int64_t channels = 1;
  /// The number of axes after the channels'. If any, there is one axis before it.
  int spatial_axes = 0;
  Detail detail = Detail::full;

  auto operator<=>(const Probe&) const = default;
};

struct Calibration {
  std::map<Probe, Statistics> statistics;
  /// Host copies of a few samples, if there is an error budget. With state, they are the start of the stream.
  std::vector<Inputs> kept;
};

/// Is told whether the sample counts, or is held out and only advances the state.
using Observer = std::function<void(const Inputs& sample, bool counts)>;

/// Runs each sample once. Throws an InputError that names the sample, counting from 0, and its faulty input.
/// `observe` is given each sample that counts and, if there is state, the others too.
Calibration calibrate(const Model& model, const std::vector<Probe>& probes, const Job& job,
                      const Observer& observe = {});

/// Whether an error budget may keep this sample aside from the ranges.
bool is_held_out(std::int64_t sample);

/// The start of a model that probes its own values.
Model without_outputs(Model model);

/// The options for running samples, in float32, through a copy of the model with other outputs.
Options probing_options(const Model& model, const Job& job);

/// A sample that outlives the memory that it came in.
Inputs copy_to_host(Inputs sample);

}  // namespace ingot::quant
