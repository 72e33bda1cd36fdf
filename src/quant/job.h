#pragma once

#include <functional>

#include "ingot/quantize.h"
#include "quant/links.h"

namespace ingot::quant {

/// Makes a program that compiles when it first runs, so that it is built for the samples' own shapes.
using Compile = std::function<Program(Model, const Options&)>;

/// What the steps of one quantization share.
struct Job {
  /// The caller's, with the target that samples run on.
  Options options;
  const Quantization& settings;
  Compile compile;
  /// The values that the result must keep: the model's outputs, and those that the options ask for.
  Names exposed;
  /// Whether the target that the result is for has a quicker attention in fp8.
  bool has_fp8_attention = false;
  /// Null if samples run on the host.
  std::shared_ptr<Device> device;

  void report_progress(std::string_view stage, std::int64_t done) const {
    if (settings.progress) settings.progress(stage, done);
  }
};

}  // namespace ingot::quant
