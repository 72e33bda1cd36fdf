#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "ingot/program.h"

namespace ingot {

/// How to calibrate: `Options::quantization`. The callbacks run on the calling thread, and an exception from
/// one stops the work and passes through.
struct Quantization {
  /// Gives the next sample, on the host or the device, and nothing after the last. A sample is not read after
  /// the next call, so its memory may then be reused.
  std::function<std::optional<Inputs>()> next_sample;
  /// The most harmful layers return to float until the error on the samples kept aside is at most this.
  std::optional<double> max_error;
  /// The error of one sample's outputs, on the host. By default, the largest among the outputs of
  /// |actual - reference| / |reference|, in Euclidean norms.
  std::function<double(const Outputs& reference, const Outputs& actual)> metric;
  /// Quantizes every attention: in int8, unfused. Otherwise only those where fp8 is quick and does little
  /// harm.
  bool attention = false;
  /// Leaves out all that improves accuracy: every tensor, weights too, gets one scale from its largest value.
  /// In int4, each weight gets the nearest level of its group's whole range.
  bool plain = false;
  /// For int4: how many of an output channel's weights share a scale and a zero point.
  std::int64_t group_size = 128;
  /// Called between steps with the stage and the number of its steps that are done.
  std::function<void(std::string_view stage, std::int64_t done)> progress;
};

/// What became of one convolution or matrix product; in fp16, also of any node that overflows.
struct LayerReport {
  std::string name;
  std::string op_type;
  /// "int4", "int8", "fp8", "fp16", "fp32" or, for a layer that was not quantized, "float".
  std::string precision;
  /// Why the layer is not in the precision that was asked for. Empty if it is.
  std::string reason;
  /// The relative error that rounding its own operands is estimated to add to its output.
  double error = 0;
  /// One for each quantized activation that it reads.
  std::vector<float> input_scales;
  std::vector<int> input_zero_points;
  /// In 8 bits, one for each output channel.
  std::vector<float> weight_scales;
};

struct Quantized {
  /// For int8 and fp8, with QuantizeLinear and DequantizeLinear nodes; for int4, with MatMulNBits.
  Model model;
  std::vector<LayerReport> report;
  /// What to compile `model` with: the caller's patterns, and the nodes that must stay in fp32.
  std::vector<std::string> keep_float;
  /// The error on the samples kept aside, if `max_error` was given.
  std::optional<double> error;
};

/// Calibrates for `options.precision`, which is int4, int8, fp8 or fp16, running the samples on
/// `options.target`. `compile` does this itself when `options.quantization` has samples.
Quantized quantize(Model model, const Options& options);

/// Quantizes without samples, from another calibrator's table of each value's largest magnitude. The operands
/// of each layer whose input has a range are rounded symmetrically to `options.precision`, which is int8 or
/// fp8. The other layers are added to `options.keep_float`.
void quantize_from_ranges(Model& model, Options& options, const std::map<std::string, double>& ranges);

/// The pattern for `keep_float` that matches this name alone.
std::string literal_pattern(const std::string& name);

/// Whether the graph, or one nested in it, has an operator that works on quantized values.
bool has_quantized_operators(const ModelGraph& graph);

/// Weights past protobuf's limit of 2 GB go to a second file, named as `file` with ".data" added.
void write_onnx(const Model& model, const std::filesystem::path& file);

}  // namespace ingot
