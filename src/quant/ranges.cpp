// Quantizes from a table of ranges, as TensorRT's implicit quantization does. A table holds one magnitude for
// each tensor and nothing about its channels, so activations get one symmetric scale, weights one for each
// output channel, and there is no smoothing or bias correction.
#include <cmath>

#include "base/check.h"
#include "base/log.h"
#include "ingot/model_builder.h"
#include "model/graph_order.h"
#include "quant/encoding.h"
#include "quant/scheme.h"

namespace ingot {
namespace {

constexpr double largest_int8 = 127;
/// The first with fp8.
constexpr int opset = 19;

class RangeRounder {
 public:
  RangeRounder(ModelBuilder& builder, bool is_fp8) : b_(builder), is_fp8_(is_fp8) {}

  std::string activation(const std::string& name, double range, DType real) {
    std::string& rounded = rounded_[name];
    if (rounded.empty()) {
      const double step = quant::storable_scale(range / (is_fp8_ ? quant::largest_fp8 : largest_int8), real);
      const std::string scale = b_.constant(Tensor::from_doubles(real, {}, {&step, 1}), name + "_scale");
      const std::string zero =
          b_.constant(Tensor::zeros(is_fp8_ ? DType::f8e4m3fn : DType::i8, {}), name + "_zero");
      const std::string codes = b_.node("QuantizeLinear", {name, scale, zero}, {}, name + "_quantized");
      rounded = b_.node("DequantizeLinear", {codes, scale, zero}, {}, name + "_dequantized");
    }
    return rounded;
  }

  std::string weights(const std::string& name, const quant::Weights& source) {
    quant::Statistics unknown;
    unknown.channels.resize(source.channels());
    const quant::QuantizedWeights rounded = quant::quantize_weights(source, unknown, {}, {.is_fp8 = is_fp8_});
    const std::vector<double> steps(rounded.scales.begin(), rounded.scales.end());
    const Tensor scales = Tensor::from_doubles(source.values.dtype(), {source.outputs()}, steps);
    return b_.node("DequantizeLinear",
                   {b_.constant(rounded.codes, name + "_quantized"), b_.constant(scales, name + "_scale")},
                   {{"axis", source.axis}}, name + "_dequantized");
  }

 private:
  ModelBuilder& b_;
  bool is_fp8_;
  std::map<std::string, std::string> rounded_;
};

}  // namespace

void quantize_from_ranges(Model& model, Options& options, const std::map<std::string, double>& ranges) {
  if (options.precision != Precision::int8 && options.precision != Precision::fp8)
    fail<OptionError>("precision is '{}', but a table of ranges is for int8 and fp8", options.precision);
  const ModelGraph source = model.graph;
  const Quantization defaults;
  const quant::Job job = {options, defaults};
  ModelBuilder builder(model, opset);
  RangeRounder rounder(builder, options.precision == Precision::fp8);
  std::vector<std::string> unranged;
  for (const quant::Layer& layer : quant::find_layers(source, quant::Links(source, {}), job)) {
    if (!layer.exemption.empty()) continue;
    const quant::Names& inputs = layer.node->inputs;
    const auto range = ranges.find(inputs[0]);
    if (layer.kind == quant::Layer::Kind::product || range == ranges.end() || !std::isnormal(range->second) ||
        range->second < 0) {
      unranged.push_back(label_of(*layer.node));
      options.keep_float.push_back(literal_pattern(unranged.back()));
      continue;
    }
    const std::string activation = rounder.activation(inputs[0], range->second, layer.weights.values.dtype());
    const std::string weights = rounder.weights(inputs[1], layer.weights);
    ModelNode& node = builder.graph().nodes[layer.node - source.nodes.data()];
    node.inputs[0] = activation;
    node.inputs[1] = weights;
  }
  model = builder.build();
  sort_nodes(model.graph);
  quant::Names outputs;
  for (const ValueInfo& output : model.graph.outputs) outputs.push_back(output.name);
  quant::prune(model.graph, outputs);
  if (!unranged.empty()) {
    log_at(LogLevel::warning,
           "{} layers, such as '{}', stay in float: they lack weights, or a range for their input",
           unranged.size(), unranged[0]);
  }
}

}  // namespace ingot
