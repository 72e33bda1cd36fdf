#pragma once

#include <functional>

#include "ingot/quantize.h"
#include "quant/links.h"

namespace ingot::quant {

/// Makes a program that compiles when it first runs, so that it is built for the samples' own shapes.
using Compile = std::function<Program(Model, const Options&)>;

/// Runs samples in order, each on the state that the one before has left. A sample that gives some of the
/// state starts a new stream from those values, and from the first values of the rest.
class SampleRunner {
 public:
  SampleRunner(const Compile& compile, Model model, const Options& options)
      : program_(compile(std::move(model), options)), state_names_(options.state) {}

  Outputs run(Inputs sample) {
    std::map<std::string, Tensor> given;
    for (const auto& [name, output] : state_names_) {
      const auto entry = sample.find(name);
      if (entry == sample.end() || !std::holds_alternative<Tensor>(entry->second)) continue;
      given[name] = std::get<Tensor>(sample.extract(entry).mapped());
    }
    if (!given.empty()) options_.state = program_.new_state(given);
    return program_.run(sample, options_);
  }

 private:
  Program program_;
  std::map<std::string, std::string> state_names_;
  RunOptions options_;
};

/// What the steps of one quantization share.
struct Job {
  /// The caller's, with the target that samples run on.
  Options options;
  const Quantization& settings;
  Compile compile;
  /// The values that the result must keep.
  Names exposed;
  /// Whether the target that the result is for has a quicker attention in fp8.
  bool has_fp8_attention = false;
  /// Null if samples run on the host.
  std::shared_ptr<Device> device;
  /// Whether `max_error` chooses the layers, here or in a graph around this one.
  bool has_budget = false;

  bool has_state() const { return !options.state.empty(); }
  void report_progress(std::string_view stage, std::int64_t done) const {
    if (settings.progress) settings.progress(stage, done);
  }
};

}  // namespace ingot::quant
